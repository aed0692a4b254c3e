/* Chooses among the plans that aot/cpu_plans.py made of a kernel. A list ends with a row of zeros. */

enum { MOST_WIDTHS = 3 };

typedef struct {
    size_t offset;
    int64_t bytes;
} Stride;

/* An array of which each worker adds to its own copy. */
typedef struct {
    const Slot* slot;
    int64_t scalar, nothing; /* for `merge` of cpu/pool/transfers.ll */
} Copied;

/* What launches have shown. Threads that race here only disturb a choice between right answers. */
typedef struct {
    int64_t picoseconds; /* of a thread */
    unsigned launches;
    int best;
    int64_t trials[MOST_WIDTHS];
} Experience;

/* One way to do a plan's atomics. */
typedef struct {
    int most_workers;
    bool by_rows;
    const Copied* copied;
    double cost;     /* of a thread with its locks, in ns, to weigh it against the other ways */
    double overhead; /* of having several workers */
    double time;     /* of a thread until one has been measured, or 0 if it may be long */
    int widths;
    Variant variants[MOST_WIDTHS];
    Experience* experience;
} Way;

/* How the threads of launches may depend on each other. */
typedef struct {
    bool is_certain;
    const Slot* const* crowded; /* They do if one of these has fewer elements than there are threads. */
    const Slot* const* twins;   /* Pairs of arrays that may be one and the same. */
    bool (*search)(const Launch* launch, const void* witnesses, int64_t block_width);
    const void* witnesses;
} Suspects;

typedef enum { UNORDERED, ORDERED_IF_APART, ORDERED_IF_ALONE } Order;

typedef struct {
    /* The launches that it serves. */
    int ndim;             /* Other axes have one thread. */
    bool counts_blocks, within_rows, is_tiled; /* With either of the last two, a launch has just `ndim` axes. */
    int64_t least_threads, longest_row;
    const Stride* strides;
    bool allows_aliases;
    Order order;
    const Suspects* suspects;

    int outermost;         /* axis */
    unsigned counted_axes; /* a bit for each that the pool shares out */
    const Way* ways;
} Plan;

/* A kernel has one for each processor. */
typedef struct {
    const Plan* plans; /* the best first; the last serves every launch */
    const Slot* slots;
    int64_t block_width;   /* the threads that cooperate */
    int64_t most_in_order; /* So few threads take slots from a counter in their order. */
    size_t grid_offset;    /* of the arguments that a kernel which uses its grid gets besides its own */
    size_t state_bytes;    /* for each thread, of a kernel that calls wp.grid_sync() */
    bool uses_grid, has_atomics, is_atomic_indirectly;
} CpuCode;

static uint64_t mix(uint64_t state, uint64_t part) {
    state = (state ^ part ^ state >> 29) * 0x2545F4914F6CDD1Dull;
    return (state ^ state >> 32) * 0x5851F42D4C957F2Dull;
}

static bool fits_shape(const Launch* launch, const Plan* plan) {
    const int64_t width = volume(launch->build->block), last = launch->extents[plan->ndim - 1];
    for (int axis = plan->ndim; axis < MOST_AXES; ++axis)
        if (launch->extents[axis] != 1) return false;
    if (plan->within_rows && (launch->ndim != plan->ndim || last % width || (plan->is_tiled && last != width))) return false;
    for (const Stride* stride = plan->strides; stride && stride->offset; ++stride)
        if (memcmp(launch->arguments + stride->offset, &stride->bytes, sizeof stride->bytes)) return false;
    return launch->threads >= plan->least_threads && last <= plan->longest_row;
}

typedef struct {
    bool is_aliased; /* An array with atomics overlaps another or itself, or has no memory. */
    bool overlaps;   /* in a way that may make threads depend on each other */
    bool depends;    /* for that or another reason */
} Hazards;

static bool are_twins(const Launch* launch, const Suspects* suspects, const Slot* one, const Slot* other) {
    const View a = view_at(launch, one), b = view_at(launch, other);
    for (const Slot* const* pair = suspects->twins; pair && *pair; pair += 2)
        if (pair[0] == one && pair[1] == other) return a.array.data == b.array.data && have_one_layout(&a, &b);
    return false;
}

static Hazards find_hazards(const Launch* launch, const CpuCode* code, const Suspects* suspects, const Span* spans) {
    const int64_t width = code->block_width;
    Hazards found = {false, false, false};
    for (int k = 0; code->slots[k].ndim; ++k) {
        const Slot* slot = &code->slots[k];
        found.is_aliased |= slot->is_updated && (spans[k].overlaps_itself || !spans[k].begin);
        found.overlaps |= slot->is_written && !slot->is_only_updated && spans[k].overlaps_itself;
        for (int j = 0; j < k; ++j) {
            const Slot* other = &code->slots[j];
            if (!(slot->is_written || other->is_written) || !spans_meet(&spans[k], &spans[j])) continue;
            found.is_aliased |= slot->is_updated || other->is_updated;
            found.overlaps |= !(slot->is_only_updated && other->is_only_updated) && !are_twins(launch, suspects, other, slot);
        }
    }
    found.depends = found.overlaps || suspects->is_certain;
    for (const Slot* const* slot = suspects->crowded; slot && *slot; ++slot) {
        const View view = view_at(launch, *slot);
        found.depends |= count_elements(&view) && count_elements(&view) * width < launch->threads;
    }
    if (!found.depends && suspects->search) found.depends = suspects->search(launch, suspects->witnesses, width);
    return found;
}

/* `spans` gets that of each slot. */
static const Plan* choose_plan(const Launch* launch, const CpuCode* code, Span* spans, Hazards* hazards) {
    const Suspects* examined = NULL;
    memset(hazards, 0, sizeof *hazards);
    for (int k = 0; code->slots[k].ndim; ++k) {
        const View view = view_at(launch, &code->slots[k]);
        spans[k] = span_of(&view);
    }
    for (const Plan* plan = code->plans;; ++plan) {
        if (plan[1].ndim && !fits_shape(launch, plan)) continue;
        if (plan->suspects && plan->suspects != examined)
            *hazards = find_hazards(launch, code, examined = plan->suspects, spans);
        if (!plan[1].ndim) return plan;
        if (hazards->is_aliased && !plan->allows_aliases) continue;
        if (plan->order == ORDERED_IF_ALONE) return plan;
        if (launch->threads <= code->most_in_order) continue;
        if (plan->order == ORDERED_IF_APART ? hazards->depends && !hazards->overlaps : !hazards->depends) return plan;
    }
}

/* Of all the arrays of which a worker has copies. 0 if one has gaps. */
static size_t copied_bytes(const Way* way, const CpuCode* code, const Span* spans) {
    size_t bytes = 0;
    for (const Copied* each = way->copied; each->slot; ++each) {
        const Span* span = &spans[each->slot - code->slots];
        if (!span->is_dense) return 0;
        bytes += padded(span->end - span->begin);
    }
    return bytes;
}

/* Weighs them as cpu/launch/planning.py does. It lowers `workers` to those that the best should have. */
static const Way* choose_way(const Launch* launch, const CpuCode* code, const Plan* plan, const Span* spans, int* workers) {
    const int64_t cores = *workers, rows = launch->extents[plan->outermost];
    const Way* best = NULL;
    double shortest = 0;
    for (const Way* way = plan->ways; way->widths; ++way) {
        const double work = (double)launch->threads * way->cost;
        int64_t count = least(least(cores, way->most_workers), way->by_rows ? rows : cores);
        double time = way->by_rows ? work * (double)divide_up(rows, count) / (double)rows : work / (double)count;
        if (way->copied) {
            const int64_t bytes = (int64_t)copied_bytes(way, code, spans);
            const double each = (double)bytes * TREADLE_COPIED_BYTE;
            if (!bytes) continue;
            count = least(least(count, 1 + TREADLE_MOST_COPIED_BYTES / bytes), llround(sqrt(work / each)));
            if (count < 2) continue;
            time = work / (double)count + (double)(count - 1) * each;
        }
        time += count > 1 ? way->overhead : 0;
        if (!best || time < shortest) best = way, shortest = time, *workers = (int)count;
    }
    return best;
}

/* Whether vectors pay depends on the data. So now and then, a few launches take turns at the widths. */
enum { TRIAL_ROUNDS = 3, TRIAL_PERIOD = 4096, SHORTEST_TRIAL = 15000 /* ns */ };

static int choose_width(const Way* way, double time, bool* is_trial) {
    Experience* experience = way->experience;
    *is_trial = false;
    if (way->widths == 1 || time < (double)SHORTEST_TRIAL) return PEEK(experience->best);
    /* The first launch is no trial, since it meets cold caches. */
    const unsigned turn = (__atomic_fetch_add(&experience->launches, 1, __ATOMIC_RELAXED) - 1) % TRIAL_PERIOD;
    *is_trial = turn < (unsigned)(TRIAL_ROUNDS * way->widths);
    for (int k = 0; !turn && k < way->widths; ++k) POKE(experience->trials[k], INT64_MAX);
    return *is_trial ? (int)turn % way->widths : PEEK(experience->best);
}

static void record_trial(const Way* way, int width, int64_t picoseconds) {
    Experience* experience = way->experience;
    int best = 0;
    POKE(experience->trials[width], least(PEEK(experience->trials[width]), picoseconds));
    for (int k = 1; k < way->widths; ++k)
        if ((double)PEEK(experience->trials[k]) < 0.95 * (double)PEEK(experience->trials[best])) best = k;
    POKE(experience->best, best);
}
