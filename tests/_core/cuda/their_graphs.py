"""The streams and captures of another library, for which the driver's calls stand in."""

import gc

import treadle as wp

NON_BLOCKING, GLOBAL_MODE = 1, 0


def their_stream(device, flags=NON_BLOCKING):
    return wp.Stream(device, cuda_stream=int(device.cu.cuStreamCreateWithPriority(flags, 0)))


class TheirGraph:
    def __init__(self, stream):
        self.cu, self.stream = stream.device.cu, stream

    def __enter__(self):
        from treadle._core.cuda.driver import api

        wp.synchronize()
        self.cu.cuStreamBeginCapture(self.stream.cuda_stream, api.CUstreamCaptureMode(GLOBAL_MODE))
        return self

    def __exit__(self, *exception):
        graph = self.cu.cuStreamEndCapture(self.stream.cuda_stream)
        self.runnable = self.cu.cuGraphInstantiate(graph, 0)
        self.cu.cuGraphDestroy(graph)

    def replay(self):
        gc.collect()
        wp.synchronize()
        self.cu.cuGraphLaunch(self.runnable, self.stream.cuda_stream)
        wp.synchronize()
