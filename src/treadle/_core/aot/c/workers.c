/* Runs one variant of a kernel over a range of threads, by the contract in cpu/pool/abi.py. */

typedef struct Worker Worker;
typedef void (*Entry)(Worker* worker, const void* block, int64_t begin, int64_t end);

/* A place in the kernel that can fault or print. In a message, bytes 1 to 8 stand for values, and 14 for the thread. */
typedef struct {
    TreadleStatus status;
    const char* message;
    void (*print)(const Scalar* values);
} Site;

typedef struct {
    Entry entry;
    size_t scratch_bytes;
    int width;
    const Site* sites;
} Variant;

/* What a thread has printed. Its values follow it. */
typedef struct {
    int64_t thread, number, site;
} Print;

/* Each worker starts on a part of its own, which is in its cache from the last launch, and then helps with the others. */
typedef struct __attribute__((aligned(APART))) {
    int64_t next, end;
} Part;

typedef struct {
    const Variant* variant;
    const char* block;
    size_t block_stride; /* if each worker has a block of its own */
    int workers;
    int64_t chunk, busy_time;
    Part* parts;
    char* scratch;
    /* These are changed under `shared_lock`. */
    int64_t fault_time, fault_thread, fault_values[TREADLE_FAULT_VALUES];
    int32_t fault_site;
    Print** prints;
    size_t print_count;
    bool has_lost_prints;
} Job;

struct Worker {
    /* What the compiled code knows of. */
    void (*fault)(Worker* worker, int32_t site, int64_t thread, const int64_t* values);
    int32_t (*poll)(Worker* worker);
    void (*print)(Worker* worker, int32_t site, const Scalar* values, int64_t count, int64_t thread);
    void* scratch;
    int64_t shared, budget;

    Job* job;
};

static void on_fault(Worker* worker, int32_t site, int64_t thread, const int64_t* values) {
    Job* job = worker->job;
    if (PEEK(job->fault_thread) <= thread) return;
    lock_shared();
    if (!job->fault_time) POKE(job->fault_time, now());
    if (thread < job->fault_thread) {
        POKE(job->fault_thread, thread);
        job->fault_site = site;
        memcpy(job->fault_values, values, sizeof job->fault_values);
    }
    unlock_shared();
}

/* A skipped access can make a loop endless. */
static int32_t on_poll(Worker* worker) {
    const int64_t since = PEEK(worker->job->fault_time);
    worker->budget = TREADLE_POLL_BUDGET;
    return since && now() - since > TREADLE_FAULT_GRACE;
}

static void on_print(Worker* worker, int32_t site, const Scalar* values, int64_t count, int64_t thread) {
    Job* job = worker->job;
    Print* print = (Print*)malloc(sizeof *print + count * sizeof *values);
    lock_shared();
    const size_t number = job->print_count;
    Print** prints = number & (number + 1) ? job->prints : (Print**)realloc(job->prints, 2 * (number + 1) * sizeof print);
    if (prints) job->prints = prints;
    if (prints && print) {
        print->thread = thread, print->number = (int64_t)number, print->site = site;
        if (count) memcpy(print + 1, values, count * sizeof *values);
        prints[job->print_count++] = print;
    } else {
        job->has_lost_prints = true;
        free(print);
    }
    unlock_shared();
}

static int compare_prints(const void* one, const void* other) {
    const Print *a = *(Print* const*)one, *b = *(Print* const*)other;
    return (a->thread != b->thread ? a->thread < b->thread : a->number < b->number) ? -1 : a != b;
}

static void write_prints(Job* job) {
    qsort(job->prints, job->print_count, sizeof *job->prints, compare_prints);
    for (size_t k = 0; k < job->print_count; free(job->prints[k++]))
        job->variant->sites[job->prints[k]->site].print((const Scalar*)(job->prints[k] + 1));
    free(job->prints);
}

__attribute__((unused)) static double from_half(uint16_t bits, int fraction_bits) {
    const int top = 0x7fff >> fraction_bits, exponent = (bits & 0x7fff) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1), significand = fraction + ((exponent > 0) << fraction_bits);
    const double finite = ldexp(significand, (exponent ? exponent : 1) - top / 2 - fraction_bits);
    return (bits >> 15 ? -1 : 1) * (exponent < top ? finite : fraction ? NAN : INFINITY);
}

static size_t padded(size_t bytes) { return (bytes + APART - 1) / APART * APART; }

static void work(void* self, int index) {
    Job* job = (Job*)self;
    void* scratch = job->scratch ? job->scratch + index * padded(job->variant->scratch_bytes) : NULL;
    Worker worker = {on_fault, on_poll, on_print, scratch, job->workers > 1, TREADLE_POLL_BUDGET, job};
    const int64_t start = now();
    for (int k = 0; k < job->workers; ++k) {
        Part* part = &job->parts[(index + k) % job->workers];
        for (int64_t begin; (begin = __atomic_fetch_add(&part->next, job->chunk, __ATOMIC_RELAXED)) < part->end;) {
            if (on_poll(&worker)) break;
            job->variant->entry(&worker, job->block + index * job->block_stride, begin, least(begin + job->chunk, part->end));
        }
    }
    __atomic_fetch_add(&job->busy_time, now() - start, __ATOMIC_RELAXED);
}

static TreadleStatus report_fault(const Job* job) {
    const Site* site = &job->variant->sites[job->fault_site];
    char* end = last_error;
    for (const unsigned char* at = (const unsigned char*)site->message;
         *at && end + 32 < last_error + sizeof last_error; ++at) {
        if (*at > TREADLE_FAULT_VALUES && *at != 14) *end++ = (char)*at;
        else end += snprintf(end, 32, "%lld", (long long)(*at == 14 ? job->fault_thread : job->fault_values[*at - 1]));
    }
    *end = 0;
    return site->status;
}

/* Sums are kept in registers for a chunk, and would lose precision over all of a huge launch. */
enum { LONGEST_SLICE = 1 << 20 };

typedef struct {
    int64_t total, grain; /* Chunks start at multiples of the grain. */
    int workers;          /* For more than one, the caller has taken the pool. */
    double time;          /* in ns, if one worker did it all: an estimate, which a run replaces by what it took */
} Range;

static TreadleStatus run_variant(const Variant* variant, const void* block, size_t block_stride, Range* range) {
    const int workers = range->workers;
    const int64_t total = range->total, grains = divide_up(total, range->grain);
    const size_t scratch_bytes = workers * padded(variant->scratch_bytes);
    Part parts[MOST_WORKERS];
    Job job = {variant, (const char*)block, block_stride, workers, 0, 0, parts, NULL, 0, INT64_MAX, {0}, 0, NULL, 0, false};
    if (scratch_bytes && posix_memalign((void**)&job.scratch, APART, scratch_bytes)) return out_of_memory(scratch_bytes);
    for (int k = 0; k < workers; ++k) {
        parts[k].next = least(divide_up(grains, workers) * k * range->grain, total);
        parts[k].end = least(divide_up(grains, workers) * (k + 1) * range->grain, total);
    }
    job.chunk = divide_up(LONGEST_SLICE, range->grain) * range->grain;
    if (workers > 1) {
        const double most = fmin(range->time / (workers * TREADLE_CHUNKS_PER_WORKER), TREADLE_LONGEST_CHUNK);
        const double share = fmin(fmax(most, TREADLE_SHORTEST_CHUNK) / range->time, 1.0 / workers);
        job.chunk = ((int64_t)(share * (double)grains) + 1) * range->grain;
    }
    run_on_pool(workers, work, &job);
    range->time = (double)job.busy_time;
    free(job.scratch);
    if (job.prints) write_prints(&job);
    if (job.fault_time) return report_fault(&job);
    return job.has_lost_prints ? fail(TREADLE_RUNTIME_ERROR, "there is no memory for what a kernel prints") : TREADLE_OK;
}
