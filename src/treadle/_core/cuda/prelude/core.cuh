struct Fault;

struct Launch {
    Fault* fault;
    int64 ticket;  // tells the host which kernel faulted
    int64 ndim, dim[4];

    TREADLE_INLINE int64 threads() const { return dim[0] * dim[1] * dim[2] * dim[3]; }
};

// Of a launch on Treadle's own grid: its turns, and how to divide by the extents of axes 1 to 3. See thread_mapping.py.
struct Numbering { uint32 count, extents[3], factors[3], shifts[3]; };

// One logical thread. A hardware thread runs several in turn when the grid is smaller than the launch.
struct Thread {
    Launch launch;
    int64 index;
    int32 tid[4];

    // From the first axis on, so that a kernel divides only for the axes that it asks for.
    TREADLE_INLINE Thread(const Launch& launch, int64 index) : launch(launch), index(index) {
        const int64* const dim = launch.dim;
        const uint64 inner[] = {uint64(dim[1] * dim[2] * dim[3]), uint64(dim[2] * dim[3]), uint64(dim[3]), 1};
        uint64 rest = index;
#pragma unroll
        for (int axis = 0; axis < 4; ++axis) {
            const uint64 position = inner[axis] == 1 ? rest : rest / inner[axis];
            tid[axis] = int32(position);
            rest -= position * inner[axis];
        }
    }

    TREADLE_INLINE Thread(const Launch& launch, uint32 turn, const Numbering& numbering, int ndim)
        : launch(launch), index(turn), tid{} {
#pragma unroll
        for (int k = 2; k >= 0; --k) {
            if (k + 1 < ndim) {
                const uint32 outer = (uint32(uint64(turn) * numbering.factors[k] >> 32) + turn) >> numbering.shifts[k];
                tid[k + 1] = int32(turn - outer * numbering.extents[k]);
                turn = outer;
            }
        }
        tid[0] = int32(turn);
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
