// Runs the lanes of a block through one snippet on one CPU thread. A barrier can be anywhere in C++, where no pass can
// cut at it, so each lane gets a stack of its own for the length of the call.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
#endif
#include <stdlib.h>

#ifdef _WIN32
extern "C" {
void* ConvertThreadToFiber(void*);
int ConvertFiberToThread();
void* CreateFiberEx(size_t, size_t, unsigned long, void (*)(void*), void*);
void DeleteFiber(void*);
void SwitchToFiber(void*);
}
#else
#include <ucontext.h>
#endif

namespace treadle_fibers {

constexpr size_t STACK_BYTES = 512 << 10;  // the most local memory that CUDA gives a thread

#ifdef _WIN32
struct Fiber {
    void* handle;
    void adopt() { handle = ConvertThreadToFiber(nullptr); }
    void leave() { ConvertFiberToThread(); }
    void start(void (*run)()) {  // The stack is only reserved. CreateFiber would commit all of it.
        handle = CreateFiberEx(0, STACK_BYTES, 0, [](void* run) { ((void (*)())run)(); }, (void*)run);
    }
    void end() { DeleteFiber(handle); }
    void switch_to(Fiber& next) { SwitchToFiber(next.handle); }
};
#else
struct Fiber {
    ucontext_t context;
    void* stack;
    void adopt() {}
    void leave() {}
    void start(void (*run)()) {
        getcontext(&context);
        context.uc_stack.ss_sp = stack = malloc(STACK_BYTES);
        context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&context, run, 0);
    }
    void end() { free(stack); }
    void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
};
#endif

struct Lane {
    Fiber fiber;
    bool is_running, is_at_barrier;
    unsigned awaited;  // the lanes of its warp that it waits for
    unsigned long long offered;  // to a shuffle
};

// Each lane has a row of slots. The first is not zero if the lane takes part, and the snippet gets the rest.
struct Block {
    void (*snippet)(unsigned long long*);
    unsigned long long* rows;
    int width, row_length, lane;
    Lane* lanes;
    Fiber scheduler;
};

inline thread_local Block* block;

inline void give_way() { block->lanes[block->lane].fiber.switch_to(block->scheduler); }

inline void wait_for_block() {
    if (!block) return;
    block->lanes[block->lane].is_at_barrier = true;
    give_way();
}

inline void wait_for_warp(unsigned mask) {
    Lane &own = block->lanes[block->lane], *const warp = block->lanes + block->lane / 32 * 32;
    for (own.awaited = mask; own.awaited; give_way()) {
        bool are_all_here = true;
        for (int k = 0; k < 32; ++k) are_all_here &= !(mask >> k & 1) || !warp[k].is_running || warp[k].awaited == mask;
        for (int k = 0; k < 32 && are_all_here; ++k) warp[k].awaited *= !(mask >> k & 1);
    }
}

// Zero from a lane that is not there.
template <class T> T shuffle(unsigned mask, T value, int source) {
    if (!block) return value;
    __builtin_memcpy(&block->lanes[block->lane].offered, &value, sizeof value);
    wait_for_warp(mask);
    const Lane& other = block->lanes[block->lane / 32 * 32 + source];
    value = T();
    if (other.is_running) __builtin_memcpy(&value, &other.offered, sizeof value);
    wait_for_warp(mask);
    return value;
}

inline void run_lane() {
    block->snippet(block->rows + block->lane * block->row_length + 1);
    block->lanes[block->lane].is_running = false;
    give_way();
}

// Gives the lanes turns, and opens the barrier when none can go on without that.
inline void run_block(void (*snippet)(unsigned long long*), unsigned long long rows, int width, int row_length) {
    Lane* const lanes = (Lane*)calloc(width + 31, sizeof(Lane));  // in whole warps
    Block own{snippet, (unsigned long long*)rows, width, row_length, 0, lanes, {}};
    block = &own;
    own.scheduler.adopt();
    int running = 0, at_barrier = 0;
    for (int k = 0; k < width; ++k) {
        running += lanes[k].is_running = own.rows[k * row_length];
        if (lanes[k].is_running) lanes[k].fiber.start(run_lane);
    }
    for (; running; own.lane = (own.lane + 1) % width) {
        if (at_barrier == running) {
            for (int k = 0; k < width; ++k) lanes[k].is_at_barrier = false;
            at_barrier = own.lane = 0;
        }
        Lane& lane = lanes[own.lane];
        if (!lane.is_running || lane.is_at_barrier) continue;
        own.scheduler.switch_to(lane.fiber);
        at_barrier += lane.is_at_barrier;
        if (!lane.is_running) lane.fiber.end(), --running;
    }
    own.scheduler.leave();
    block = nullptr;
    free(lanes);
}

}  // namespace treadle_fibers

#define TREADLE_SHUFFLE ::treadle_fibers::shuffle
#define WP_TILE_SYNC() ::treadle_fibers::wait_for_block()
#define WP_TILE_THREAD_IDX (::treadle_fibers::block ? ::treadle_fibers::block->lane : 0)
#define WP_TILE_BLOCK_DIM (::treadle_fibers::block ? ::treadle_fibers::block->width : 1)
