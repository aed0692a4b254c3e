/* Launches on the CPU. */

enum { FINISHED = INT32_MAX }; /* the progress of a thread that waits at no wp.grid_sync() */

/* The routines of cpu/pool/transfers.ll, and their block. */
typedef struct {
    Entry merge, copy_strided;
} Transfers;

typedef struct {
    char *to, *from;
    int64_t bytes, shape[MOST_AXES], to_strides[MOST_AXES], from_strides[MOST_AXES];
    int64_t copies, copy_stride, scalar, nothing;
} Transfer;

static const Transfers* transfers_for(int processor);
static int best_processor(void); /* -1 if none fits */

/* Most atomics take no lock, so launches from different threads take turns if theirs may touch the same memory. */
typedef struct Claim {
    struct Claim* earlier;
    const CpuCode* code;
    const Span* spans;
} Claim;

static Claim* latest_claim;
static pthread_cond_t claim_dropped = PTHREAD_COND_INITIALIZER;

static bool claims_meet(const Claim* a, const Claim* b) {
    for (int k = 0; a->code->slots[k].ndim; ++k)
        for (int j = 0; a->code->slots[k].is_updated && b->code->slots[j].ndim; ++j)
            if (b->code->slots[j].is_updated && spans_meet(&a->spans[k], &b->spans[j])) return true;
    return a->code->is_atomic_indirectly || b->code->is_atomic_indirectly;
}

static void wait_for_turn(Claim* claim) {
    lock_shared();
    claim->earlier = latest_claim, latest_claim = claim;
    for (const Claim* other = claim->earlier; other;) {
        const bool waits = claims_meet(claim, other);
        if (waits) pthread_cond_wait(&claim_dropped, &shared_lock);
        other = waits ? claim->earlier : other->earlier;
    }
    unlock_shared();
}

static void drop_claim(const Claim* claim) {
    lock_shared();
    Claim** link = &latest_claim;
    while (*link != claim) link = &(*link)->earlier;
    *link = claim->earlier;
    if (latest_claim) pthread_cond_broadcast(&claim_dropped);
    unlock_shared();
}

static void forget_claims(void) {
    latest_claim = NULL;
    pthread_cond_init(&claim_dropped, NULL);
}

__attribute__((constructor)) static void guard_claims(void) { pthread_atfork(NULL, NULL, forget_claims); }

/* Each helper adds to copies of the arrays. Merging leaves those neutral, so the next such launch finds them ready. */
static TreadleStatus run_with_copies(const Launch* launch, const CpuCode* code, const Span* spans, const Way* way,
                                     const Variant* variant, Range* range) {
    const size_t block_bytes = padded(sizeof *launch - offsetof(Launch, ndim)), stride = copied_bytes(way, code, spans);
    const int helpers = range->workers - 1;
    const size_t bytes = range->workers * block_bytes + helpers * stride;
    uint64_t key = mix((uintptr_t)way, (uint64_t)helpers);
    for (const Copied* each = way->copied; each->slot; ++each)
        key = mix(key, spans[each->slot - code->slots].end - spans[each->slot - code->slots].begin);
    const bool is_ready = pool.arena && pool.arena_key == key;
    if (!is_ready) {
        free(pool.arena);
        pool.arena = NULL, pool.arena_key = key;
        if (posix_memalign((void**)&pool.arena, APART, bytes)) return out_of_memory(bytes);
    }
    char *blocks = pool.arena + helpers * stride, *first = pool.arena;
    for (int k = 0; k <= helpers; ++k) memcpy(blocks + k * block_bytes, &launch->ndim, sizeof *launch - offsetof(Launch, ndim));
    for (const Copied* each = way->copied; each->slot; ++each) {
        const Span* span = &spans[each->slot - code->slots];
        const size_t pointer = offsetof(Launch, arguments) - offsetof(Launch, ndim) + each->slot->pointer;
        for (int k = 0; k < helpers; ++k) {
            char* copy = first + k * stride;
            memcpy(blocks + (k + 1) * block_bytes + pointer, &copy, sizeof copy);
            for (size_t at = 0; !is_ready && at < span->end - span->begin; at += 8) memcpy(copy + at, &each->nothing, 8);
        }
        first += padded(span->end - span->begin);
    }
    const TreadleStatus status = run_variant(variant, blocks, block_bytes, range);
    const Variant merging = {transfers_for(best_processor())->merge, 0, 1, NULL};
    first = pool.arena;
    for (const Copied* each = way->copied; each->slot; ++each) {
        const Span* span = &spans[each->slot - code->slots];
        const Transfer merge = {(char*)span->begin, first, 1, {0}, {0}, {0}, helpers, (int64_t)stride, each->scalar, each->nothing};
        Range merged = {(int64_t)(span->end - span->begin), APART, range->workers, 0};
        merged.time = (double)(merged.total * helpers) * TREADLE_COPIED_BYTE;
        if (merged.time < 2 * TREADLE_WORK_PER_WORKER) merged.workers = 1;
        run_variant(&merging, &merge, 0, &merged);
        first += padded(span->end - span->begin);
    }
    return status;
}

static TreadleStatus run_plan(const Launch* launch, const CpuCode* code, const Plan* plan, const Span* spans, int workers) {
    const double threads = (double)launch->threads;
    Range range = {1, 1, 1, 0};
    for (int axis = 0; axis < MOST_AXES; ++axis) range.total *= plan->counted_axes >> axis & 1 ? launch->extents[axis] : 1;
    if (plan->counts_blocks) range.total = divide_up(launch->threads, volume(launch->build->block));
    workers = (int)least(workers, range.total);
    const Way* way = choose_way(launch, code, plan, spans, &workers);
    const int64_t measured = PEEK(way->experience->picoseconds);
    range.time = measured ? 1e-3 * (double)measured * threads : way->time ? way->time * threads : 1e7;
    range.workers = take_pool((int)fmin(workers, range.time / TREADLE_WORK_PER_WORKER));
    bool is_trial;
    const int width = choose_width(way, range.time, &is_trial);
    const Variant* variant = &way->variants[width];
    range.grain = way->by_rows ? range.total / launch->extents[plan->outermost] : 1;
    if (range.grain == 1) range.grain = least(variant->width, divide_up(range.total, range.workers));
    const TreadleStatus status = way->copied && range.workers > 1 ? run_with_copies(launch, code, spans, way, variant, &range)
                                                                  : run_variant(variant, &launch->ndim, 0, &range);
    if (range.workers > 1) return_pool();
    const int64_t picoseconds = (int64_t)(1e3 * range.time / threads) + 1;
    /* A brief launch is mostly overhead, which says nothing of a longer one. */
    if (!measured || range.time > TREADLE_SHORTEST_CHUNK || picoseconds < measured)
        POKE(way->experience->picoseconds, picoseconds);
    if (is_trial) record_trial(way, width, picoseconds);
    return status;
}

static TreadleStatus run_once(const Launch* launch, const CpuCode* code) {
    Span spans[TREADLE_MOST_SLOTS];
    Hazards hazards;
    const Plan* plan = choose_plan(launch, code, spans, &hazards);
    const bool is_alone = plan->order == ORDERED_IF_ALONE && (hazards.depends || launch->threads <= code->most_in_order);
    Claim claim = {NULL, code, spans};
    if (code->has_atomics) wait_for_turn(&claim);
    const TreadleStatus status = run_plan(launch, code, plan, spans, is_alone ? 1 : usable_cores());
    if (code->has_atomics) drop_claim(&claim);
    return status;
}

/* Launches again until no thread waits at a wp.grid_sync(). */
static TreadleStatus run_on_grid(Launch* launch, const CpuCode* code, int64_t blocks) {
    struct {
        int32_t* state;
        int64_t capacity;
        uint32_t grid[3];
    } extra = {NULL, (launch->threads + 7) / 8 * 8, {(uint32_t)blocks, 1, 1}};
    if (launch->has_config) memcpy(extra.grid, launch->config.grid, sizeof extra.grid);
    if (code->state_bytes && !(extra.state = (int32_t*)calloc(extra.capacity, code->state_bytes)))
        return out_of_memory(extra.capacity * code->state_bytes);
    memcpy(launch->arguments + code->grid_offset, &extra, sizeof extra);
    TreadleStatus status = run_once(launch, code);
    for (int64_t thread = 0; extra.state && thread < launch->threads; ++thread)
        while (!status && extra.state[thread] != FINISHED) status = run_once(launch, code);
    free(extra.state);
    return status;
}

static TreadleStatus start_on_cpu(Launch* launch, const void* codes) {
    const Kernel* kernel = launch->kernel;
    const CpuCode* code = (const CpuCode*)codes + best_processor();
    const int64_t blocks = divide_up(launch->threads, volume(launch->build->block));
    REQUIRE_OF_LAUNCH(!launch->build->cooperates || blocks <= INT32_MAX, "it has too many blocks");
    return code->uses_grid ? run_on_grid(launch, code, blocks) : run_once(launch, code);
}

__attribute__((unused)) static bool depends_on_order(const Launch* launch, const void* codes) {
    Span spans[TREADLE_MOST_SLOTS];
    Hazards hazards;
    choose_plan(launch, (const CpuCode*)codes + best_processor(), spans, &hazards);
    return hazards.depends;
}

static TreadleStatus enter_cpu(Device* device) {
    (void)device;
    if (best_processor() >= 0) return TREADLE_OK;
    return fail(TREADLE_RUNTIME_ERROR, "the exported code needs a processor with " TREADLE_LEAST_PROCESSORS);
}

static void leave_cpu(const Device* device) { (void)device; }

static TreadleStatus allocate_on_cpu(const Device* device, size_t bytes, char** data) {
    (void)device;
    return posix_memalign((void**)data, APART, bytes) ? out_of_memory(bytes) : TREADLE_OK;
}

static void release_on_cpu(const Device* device, char* data) { (void)device, free(data); }

static TreadleStatus clear_on_cpu(const Device* device, char* data, size_t bytes) {
    (void)device;
    if (bytes) memset(data, 0, bytes);
    return TREADLE_OK;
}

static TreadleStatus copy_on_cpu(const Device* device, void* to, const void* from, size_t bytes) {
    (void)device;
    if (bytes) memcpy(to, from, bytes);
    return TREADLE_OK;
}

static TreadleStatus rearrange_on_cpu(const Device* device, const View* to, const View* from) {
    const Variant copying = {transfers_for(best_processor())->copy_strided, 0, 1, NULL};
    Transfer copy = {to->array.data, from->array.data, to->element_bytes, {1, 1, 1, 1}, {0}, {0}, 0, 0, 0, 0};
    Range range = {count_elements(to), 1, 1, 0};
    (void)device;
    for (int axis = 0, at = MOST_AXES - to->ndim; axis < to->ndim; ++axis, ++at) {
        copy.shape[at] = to->array.shape[axis];
        copy.to_strides[at] = to->array.strides[axis], copy.from_strides[at] = from->array.strides[axis];
    }
    return run_variant(&copying, &copy, 0, &range);
}

static TreadleStatus wait_on_cpu(const Device* device, bool for_all_streams) {
    (void)device, (void)for_all_streams;
    return TREADLE_OK;
}

static const Backend cpu_backend = {
    false, enter_cpu, leave_cpu, start_on_cpu, allocate_on_cpu, release_on_cpu, clear_on_cpu, copy_on_cpu,
    rearrange_on_cpu, wait_on_cpu};
