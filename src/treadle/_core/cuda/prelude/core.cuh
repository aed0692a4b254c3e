struct Fault;

struct Launch {
    Fault* fault;
    int64 ticket;  // tells the host which kernel faulted
    int64 ndim, dim[4];

    TREADLE_INLINE int64 threads() const { return dim[0] * dim[1] * dim[2] * dim[3]; }
};

// One logical thread. A hardware thread runs several in turn when the grid is smaller than the launch.
struct Thread {
    Launch launch;
    int64 index;
    int32 tid[4];

    TREADLE_INLINE Thread(const Launch& launch, int64 index) : launch(launch), index(index), tid{} {
        uint64 rest = index;
#pragma unroll
        for (int axis = 3; axis > 0; --axis) {
            if (axis < launch.ndim) {
                tid[axis] = int32(rest % uint64(launch.dim[axis]));
                rest /= uint64(launch.dim[axis]);
            }
        }
        tid[0] = int32(rest);
    }
};

TREADLE_INLINE int32 hardware_lane() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
TREADLE_INLINE int32 hardware_lanes() { return blockDim.x * blockDim.y * blockDim.z; }
TREADLE_INLINE int64 hardware_block() { return blockIdx.x + int64(gridDim.x) * (blockIdx.y + gridDim.y * blockIdx.z); }
TREADLE_INLINE int64 hardware_blocks() { return int64(gridDim.x) * gridDim.y * gridDim.z; }
TREADLE_INLINE int64 hardware_thread() { return hardware_block() * hardware_lanes() + hardware_lane(); }
TREADLE_INLINE int64 hardware_threads() { return hardware_blocks() * hardware_lanes(); }

constexpr uint32 WHOLE_WARP = 0xffffffffu;  // Lanes that a last warp lacks count as having exited.

template <class T> TREADLE_INLINE T shuffle(T value, int32 source) {
    return bitcast<T>(__shfl_sync(WHOLE_WARP, Word<T>(to_slot(value)), source));
}
