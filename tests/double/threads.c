/* Runs a grid on one host thread. A CUDA thread runs until it has to wait, and only then keeps a stack of its own.
 *
 * Odd blocks start from their last thread, so that a missing barrier shows whichever way the data flows.
 * DOUBLE_REVERSED turns round the order of the blocks, and of the threads in each.
 */
#undef _FORTIFY_SOURCE /* It refuses a jump to another stack. */
#include "double.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { STACK_BYTES = 1 << 20, JUNK = 0xcd, WATCHED_BYTES = 1024, WARP = 32 };

typedef struct Fiber {
    ucontext_t start;
    jmp_buf context; /* swapcontext would make a system call for each switch */
    bool has_started;
    struct Fiber* next;
    char* stack;
} Fiber;

typedef struct {
    unsigned expected, arrived, phase;
    unsigned mask; /* of the lanes, in a warp's barrier */
} Barrier;

typedef struct {
    Barrier barriers[WARP]; /* one for each mask that is being waited with */
    unsigned running, active[WARP];
    const void* converging[WARP]; /* where each lane asks which others are with it */
    unsigned long long values[WARP], results[WARP];
    int sources[WARP];
    unsigned exchanging;
} Warp;

typedef struct Copy {
    struct Copy* earlier;
    void* target;
    const void* source;
    unsigned bytes, commits;
} Copy;

typedef struct {
    Fiber* fiber; /* while it waits */
    const Barrier* barrier;
    unsigned phase;
} Thread;

typedef struct {
    Dim3 index;
    unsigned long serial;
    unsigned rank, started, finished;
    Barrier barrier, running_barrier, *cluster_barrier;
    unsigned votes[2];
    Warp warps[1024 / WARP];
    Copy* copies[1024]; /* the latest of each thread that is not yet done */
    Thread threads[1024];
    char* shared_memory; /* a copy, while another block runs */
} Block;

/* The same as in shim.hpp. */
struct {
    Dim3 thread, block, block_dim, grid_dim;
    unsigned cluster_rank, shared_bytes;
    unsigned long long grid_id;
} double_place;

static const Grid* grid;
static Block* block;
static unsigned width, lane;
static jmp_buf scheduler;
static Fiber *running, *idle;
static CUresult failure;
static bool has_progressed, is_reversed;

static unsigned volume(Dim3 dim) { return dim.x * dim.y * dim.z; }
static Dim3 unravel(unsigned long n, Dim3 dim) { return (Dim3){n % dim.x, n / dim.x % dim.y, n / dim.x / dim.y}; }

static void become(unsigned next) {
    lane = next;
    double_place.thread = unravel(lane, grid->block);
}

static void open_if_full(Barrier* barrier) {
    if (barrier->arrived && barrier->arrived == barrier->expected)
        *barrier = (Barrier){barrier->expected, 0, barrier->phase + 1};
}

static void stop_expecting(Barrier* barrier) {
    --barrier->expected;
    open_if_full(barrier);
}

/* All barriers but that of generated code count an exit as an arrival. */
static void finish_thread(void) {
    Warp* warp = &block->warps[lane / WARP];
    ++block->finished;
    stop_expecting(block->cluster_barrier);
    stop_expecting(&block->running_barrier);
    warp->running &= ~(1u << lane % WARP);
    for (Barrier* each = warp->barriers; each < warp->barriers + WARP; ++each)
        if (each->arrived && each->mask >> lane % WARP & 1) stop_expecting(each);
    has_progressed = true;
}

static unsigned nth_lane(unsigned n) {
    return (block->index.x + block->index.y + block->index.z + is_reversed) % 2 ? width - 1 - n : n;
}

static void suspend(void) {
    if (!_setjmp(running->context)) _longjmp(scheduler, 1);
}

static void run_threads(void) {
    while (true) {
        while (block->started < width) {
            become(nth_lane(block->started++));
            grid->entry(grid->arguments);
            finish_thread();
        }
        running->next = idle;
        idle = running;
        suspend();
    }
}

static void resume(Fiber* fiber) {
    running = fiber;
    if (_setjmp(scheduler)) return;
    if (fiber->has_started) _longjmp(fiber->context, 1);
    fiber->has_started = true;
    setcontext(&fiber->start);
}

static Fiber* idle_fiber(void) {
    Fiber* fiber = idle;
    if (fiber) return idle = fiber->next, fiber;
    fiber = calloc(1, sizeof *fiber);
    fiber->stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    getcontext(&fiber->start);
    fiber->start.uc_stack = (stack_t){.ss_sp = fiber->stack, .ss_size = STACK_BYTES};
    makecontext(&fiber->start, run_threads, 0);
    return fiber;
}

/* Without a barrier, only lets the others have a turn. */
static void wait_at(Barrier* barrier) {
    block->threads[lane] = (Thread){running, barrier, barrier ? barrier->phase : 0};
    has_progressed = true;
    if (barrier) {
        ++barrier->arrived;
        open_if_full(barrier);
    }
    suspend();
}

void double_yield(void) { wait_at(NULL); }
void double_sync_cluster(void) { wait_at(block->cluster_barrier); }

void double_sync_block(void) {
    tally.barriers += !block->barrier.arrived;
    wait_at(&block->barrier);
}

void fail_launch(CUresult status) {
    failure = status;
    _longjmp(scheduler, 1);
}

void double_trap(void) { fail_launch(CUDA_ERROR_LAUNCH_FAILED); }

unsigned running_lane(void) { return lane; }
unsigned long running_warp(void) { return (unsigned long)&block->warps[lane / WARP]; }

unsigned long running_epoch(void) {
    return (block->serial << 32) + block->barrier.phase + block->running_barrier.phase;
}

long shared_offset(const void* address) {
    const long offset = (const char*)address - grid->shared_memory();
    return offset < (long)grid->shared_bytes ? offset : -1;
}

/* A snippet's barrier. As on a GPU, it does not wait for threads that have exited. Gives how many of them count. */
int double_count(bool counts) {
    unsigned* votes = &block->votes[block->running_barrier.phase % 2];
    *votes = counts + (block->running_barrier.arrived ? *votes : 0);
    tally.barriers += !block->running_barrier.arrived;
    wait_at(&block->running_barrier);
    return *votes;
}

/* Waits for the lanes of the warp in the mask, and gives those of them that have not exited. */
unsigned double_sync_warp(unsigned mask) {
    Warp* warp = &block->warps[lane / WARP];
    if (!(mask >> lane % WARP & 1)) die("a lane waits for its warp with a mask that leaves it out");
    Barrier* barrier = warp->barriers;
    if (!barrier->arrived || barrier->mask != mask) {
        barrier = NULL;
        for (Barrier* each = warp->barriers; each < warp->barriers + WARP; ++each)
            if (each->arrived ? each->mask == mask : !barrier) barrier = each;
    }
    barrier->mask = mask;
    barrier->expected = __builtin_popcount(mask & warp->running);
    wait_at(barrier);
    return mask & warp->running;
}

/* The value of the lane `source`, or junk if that takes no part. Without a source, a bit for each lane that has a value.
 * The first lane to go on works out the results of all, before any can give its next value. */
unsigned long long double_exchange(unsigned mask, unsigned long long value, int source) {
    Warp* warp = &block->warps[lane / WARP];
    const unsigned own = lane % WARP;
    warp->values[own] = value, warp->sources[own] = source, warp->exchanging |= 1u << own;
    const unsigned present = double_sync_warp(mask);
    if (warp->exchanging >> own & 1) {
        unsigned votes = 0;
        for (unsigned k = 0; k < WARP; ++k) votes |= (unsigned)(warp->values[k] != 0) << k;
        for (unsigned k = 0; k < WARP; ++k) {
            const int from = warp->sources[k];
            if (present >> k & 1)
                warp->results[k] = from < 0 ? votes & present : present >> from & 1 ? warp->values[from] : ~0ull / 255 * JUNK;
        }
        warp->exchanging &= ~present;
    }
    return warp->results[own];
}

unsigned long long* double_warp_values(void) { return block->warps[lane / WARP].values; }

/* The lanes of the warp that get to the same instruction before this one has another turn. */
unsigned double_active_lanes(void) {
    Warp* warp = &block->warps[lane / WARP];
    const void* site = warp->converging[lane % WARP] = __builtin_return_address(0);
    wait_at(NULL);
    if (warp->converging[lane % WARP]) {
        unsigned mask = 0;
        for (unsigned k = 0; k < WARP; ++k) mask |= (unsigned)(warp->converging[k] == site) << k;
        for (unsigned k = 0; k < WARP; ++k)
            if (mask >> k & 1) warp->active[k] = mask, warp->converging[k] = NULL;
    }
    return warp->active[lane % WARP];
}

/* An asynchronous copy happens as late as it may: when its thread waits for it. */
void double_copy(void* target, const void* source, unsigned bytes) {
    if (((size_t)target | (size_t)source) % bytes) double_trap();
    double_access(LOAD, source, bytes, __builtin_return_address(0));
    double_access(STORE, target, bytes, __builtin_return_address(0));
    Copy* copy = malloc(sizeof *copy);
    *copy = (Copy){block->copies[lane], target, source, bytes, 0};
    block->copies[lane] = copy;
}

void double_commit_copies(void) {
    for (Copy* copy = block->copies[lane]; copy; copy = copy->earlier) ++copy->commits;
}

void double_wait_for_copies(unsigned groups_left) {
    for (Copy **link = &block->copies[lane], *copy; (copy = *link);) {
        if (copy->commits <= groups_left) {
            link = &copy->earlier;
            continue;
        }
        watch_for_races(STORE, shared_offset(copy->target), copy->bytes);
        memcpy(copy->target, copy->source, copy->bytes);
        *link = copy->earlier;
        free(copy);
    }
}

static void give_turn(Block* next) {
    char* shared = grid->shared_memory();
    block = next;
    double_place.block = block->index;
    double_place.cluster_rank = block->rank;
    memcpy(shared, block->shared_memory, grid->shared_bytes);
    memset(shared + grid->shared_bytes, JUNK, WATCHED_BYTES);
    while (block->started < width && !failure) resume(idle_fiber());
    for (unsigned n = 0; n < width && block->finished < width && !failure; ++n) {
        const Thread thread = block->threads[nth_lane(n)];
        if (!thread.fiber || (thread.barrier && thread.barrier->phase == thread.phase)) continue;
        become(nth_lane(n));
        block->threads[lane].fiber = NULL;
        resume(thread.fiber);
    }
    memcpy(block->shared_memory, shared, grid->shared_bytes);
    for (int k = 0; k < WATCHED_BYTES; ++k)
        if ((unsigned char)shared[grid->shared_bytes + k] != JUNK) failure = CUDA_ERROR_ILLEGAL_ADDRESS;
}

static void let_another_grid_run(void) {
    const typeof(double_place) place = double_place;
    const Grid* const own = grid;
    const bool had_progressed = has_progressed;
    overlap_cooperative_launch();
    double_place = place, grid = own, width = volume(own->block), has_progressed = had_progressed;
}

/* Runs `count` clusters side by side. */
static void run_clusters(unsigned long first, unsigned count, Dim3 clusters) {
    const Dim3 shape = grid->cluster;
    const unsigned size = volume(shape), total = count * size;
    Block* blocks = calloc(total, sizeof *blocks);
    Barrier barriers[count];
    for (unsigned k = 0; k < total; ++k) {
        const Dim3 at = unravel(first + k / size, clusters), within = unravel(k % size, shape);
        barriers[k / size] = (Barrier){size * width};
        blocks[k].index = (Dim3){at.x * shape.x + within.x, at.y * shape.y + within.y, at.z * shape.z + within.z};
        static unsigned long serial;
        blocks[k].serial = ++serial, blocks[k].rank = k % size;
        blocks[k].barrier.expected = blocks[k].running_barrier.expected = width;
        for (unsigned n = 0; n < width; ++n) blocks[k].warps[n / WARP].running |= 1u << n % WARP;
        blocks[k].cluster_barrier = &barriers[k / size];
        blocks[k].shared_memory = memset(malloc(grid->shared_bytes + 1), JUNK, grid->shared_bytes);
    }
    for (bool is_done = false; !is_done && !failure;) {
        is_done = true, has_progressed = false;
        for (unsigned k = 0; k < total && !failure; ++k) {
            if (blocks[k].finished < width) give_turn(&blocks[k]);
            if (grid->is_cooperative && !failure && !double_is_counting) let_another_grid_run();
            is_done &= blocks[k].finished == width;
        }
        if (!has_progressed && !failure) failure = CUDA_ERROR_LAUNCH_TIMEOUT; /* a barrier that not all threads reach */
    }
    count_requests();
    for (unsigned k = 0; k < total; ++k) free(blocks[k].shared_memory);
    free(blocks);
}

CUresult run_grid(const Grid* launched) {
    grid = launched, width = volume(grid->block), failure = CUDA_SUCCESS;
    double_place.block_dim = grid->block;
    double_place.grid_dim = grid->grid;
    double_place.shared_bytes = grid->shared_bytes;
    static unsigned long long grids;
    double_place.grid_id = ++grids;
    is_reversed = getenv("DOUBLE_REVERSED");
    const Dim3 clusters = {grid->grid.x / grid->cluster.x, grid->grid.y / grid->cluster.y,
                           grid->grid.z / grid->cluster.z};
    const unsigned together = grid->is_cooperative ? volume(clusters) : 1;
    for (unsigned long first = 0; first < volume(clusters) && !failure; first += together)
        run_clusters(is_reversed ? volume(clusters) - together - first : first, together, clusters);
    return failure;
}
