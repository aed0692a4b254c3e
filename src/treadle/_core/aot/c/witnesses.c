/* Looks for two threads of a launch that meet in a suspect pair of accesses, in a sample of its threads.
 *
 * This is the search of passes/analysis/dependences/witnesses.py, for arrays that do not overlap. Its steps are
 * compiled, and a list ends with a negative number.
 */

enum { REMEMBERED_SEARCHES = 64, TRIP_CHOICES = 7 };

typedef struct {
    int index, extent, stride; /* steps */
    bool is_known;
} ReachAxis;

typedef struct {
    int start, runs, ndim;
    int64_t bytes;
    ReachAxis axes[MOST_AXES];
} Reach;

typedef struct {
    int one, other; /* reaches */
    unsigned axes;  /* It takes two threads that differ along one of these. */
} Pair;

typedef struct {
    int64_t index[MOST_AXES], number;
    int trips[2]; /* of loops at even and at odd depths: 0 for the first, 1 for the second, 2 for the last */
} Probe;

typedef struct {
    /* Works out the steps that all threads share if there is no probe, and otherwise the rest. */
    void (*evaluate)(int64_t* steps, const Launch* launch, const Probe* probe, int64_t block_width);
    int step_count, reach_count;
    bool has_loops;
    const int *deciding, *marks; /* the steps on which the answer depends, and those near which to look */
    const Reach* reaches;
    const Pair* pairs;
    uint64_t* answers; /* in the lowest bit of their keys */
} Witnesses;

typedef struct {
    int64_t address;
    const Probe* probe;
} Touch;

__attribute__((unused)) static int64_t quotient(int64_t a, int64_t b) {
    return !b ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

__attribute__((unused)) static int64_t rest_of(int64_t a, int64_t b) { return b && b != -1 ? a % b : 0; }

__attribute__((unused)) static int64_t trip_of(int choice, int64_t count) {
    return count < 2 ? 0 : choice == 2 ? count - 1 : choice;
}

typedef struct {
    int count, room;
    int64_t extent, indices[TREADLE_MOST_SAMPLED];
} AxisSample;

static void add_index(AxisSample* sample, int64_t index) {
    if (index < 0 || index >= sample->extent || sample->count == sample->room) return;
    for (int k = 0; k < sample->count; ++k)
        if (sample->indices[k] == index) return;
    sample->indices[sample->count++] = index;
}

/* Its ends, what lies near the numbers that the kernel computes, and then the first ones. */
static void sample_axis(AxisSample* sample, const int64_t* steps, const int* marks, int64_t width, int64_t inner) {
    const int64_t extent = sample->extent, ends[] = {0, 1, extent - 1, 2, width, extent / 2};
    for (int shift = 0; shift < 3; ++shift) {
        for (int k = 0; k < 6; ++k) add_index(sample, ends[k] + (shift == 2 ? -1 : shift));
        for (int kind = 0; kind < 6; ++kind)
            for (const int* mark = marks; *mark >= 0; ++mark) {
                if (steps[*mark] < -INT32_MAX || steps[*mark] > INT32_MAX) continue;
                const int64_t n = llabs(steps[*mark]), near[] = {n, n / inner, 2 * n, extent - n, n % extent, n / 2};
                add_index(sample, near[kind] + (shift == 2 ? -1 : shift));
            }
    }
    for (int64_t index = 0; sample->count < sample->room; ++index) add_index(sample, index);
}

static int choose_probes(Probe* probes, const Launch* launch, const Witnesses* witnesses, const int64_t* steps,
                         int64_t width) {
    static const int trips[TRIP_CHOICES][2] = {{0, 0}, {1, 1}, {2, 2}, {0, 1}, {1, 0}, {0, 2}, {2, 0}};
    int count = witnesses->has_loops ? TRIP_CHOICES : 1, room = TREADLE_MOST_SAMPLED;
    memset(probes, 0, count * sizeof *probes);
    for (int k = 0; k < count; ++k) memcpy(probes[k].trips, trips[k], sizeof *trips);
    for (unsigned done = 0, left = MOST_AXES; left; --left) {
        int axis = -1; /* the shortest that is left, which leaves more room to the others */
        for (int k = 0; k < MOST_AXES; ++k)
            if (!(done >> k & 1) && (axis < 0 || launch->extents[k] < launch->extents[axis])) axis = k;
        done |= 1u << axis;
        int64_t inner = 1;
        for (int k = axis + 1; k < MOST_AXES; ++k) inner *= launch->extents[k];
        AxisSample sample;
        sample.count = 0, sample.extent = launch->extents[axis];
        sample.room = (int)least(sample.extent, (int64_t)pow(room, 1.0 / left));
        sample_axis(&sample, steps, witnesses->marks, width, inner);
        for (int k = count * sample.count - 1; k >= 0; --k) {
            probes[k] = probes[k % count];
            probes[k].index[axis] = sample.indices[k / count];
            probes[k].number += probes[k].index[axis] * inner;
        }
        count *= sample.count, room /= sample.count;
    }
    return count;
}

/* Tells whether the access may run, in bounds. */
static bool locate(const Reach* reach, const int64_t* steps, int64_t* address) {
    uint64_t sum = (uint64_t)steps[reach->start];
    for (const ReachAxis* axis = reach->axes; axis < reach->axes + reach->ndim; ++axis) {
        const int64_t index = steps[axis->index] + (axis->is_known && steps[axis->index] < 0 ? steps[axis->extent] : 0);
        if (axis->is_known && (index < 0 || index >= steps[axis->extent])) return false;
        sum += (uint64_t)index * (uint64_t)steps[axis->stride];
    }
    *address = (int64_t)(sum & INT64_MAX >> 1);
    return steps[reach->runs] != 0;
}

static int compare_touches(const void* one, const void* other) {
    const int64_t a = ((const Touch*)one)->address, b = ((const Touch*)other)->address;
    return (a > b) - (a < b);
}

/* The threads of a block count as one. */
static int64_t owner_of(const Launch* launch, const Probe* probe, unsigned axes, int64_t width) {
    int64_t number = 0;
    for (int axis = 0; axis < MOST_AXES; ++axis)
        number = number * launch->extents[axis] + (axes >> axis & 1 ? probe->index[axis] : 0);
    return number / width;
}

static bool find_witness(const Launch* launch, const Witnesses* witnesses, int64_t* steps, int64_t width,
                         Probe* probes, Touch* touches, int* counts) {
    const int count = choose_probes(probes, launch, witnesses, steps, width);
    for (const Probe* probe = probes; probe < probes + count; ++probe) {
        witnesses->evaluate(steps, launch, probe, width);
        for (int k = 0; k < witnesses->reach_count; ++k) {
            Touch* touch = &touches[k * count + counts[k]];
            touch->probe = probe;
            counts[k] += locate(&witnesses->reaches[k], steps, &touch->address);
        }
    }
    for (int k = 0; k < witnesses->reach_count; ++k) qsort(touches + k * count, counts[k], sizeof(Touch), compare_touches);
    for (const Pair* pair = witnesses->pairs; pair->one >= 0; ++pair) {
        const Touch *one = touches + pair->one * count, *first = touches + pair->other * count;
        const Touch *one_end = one + counts[pair->one], *other_end = first + counts[pair->other];
        for (; one < one_end; ++one) {
            const int64_t owner = owner_of(launch, one->probe, pair->axes, width);
            const int64_t end = one->address + witnesses->reaches[pair->one].bytes;
            while (first < other_end && first->address + witnesses->reaches[pair->other].bytes <= one->address) ++first;
            for (const Touch* other = first; other < other_end && other->address < end; ++other)
                if (owner_of(launch, other->probe, pair->axes, width) != owner) return true;
        }
    }
    return false;
}

/* Without memory for the search it answers yes, which is only slower. */
static bool search_witnesses(const Launch* launch, const void* record, int64_t width) {
    const Witnesses* witnesses = (const Witnesses*)record;
    int64_t* steps = (int64_t*)calloc(witnesses->step_count, sizeof *steps);
    if (!steps) return true;
    witnesses->evaluate(steps, launch, NULL, width);
    uint64_t key = 1;
    for (int axis = 0; axis < MOST_AXES; ++axis) key = mix(key, (uint64_t)launch->extents[axis]);
    for (const int* step = witnesses->deciding; *step >= 0; ++step) key = mix(key, (uint64_t)steps[*step]);
    uint64_t *place = &witnesses->answers[(key >> 32) % REMEMBERED_SEARCHES], answer = PEEK(*place);
    if ((answer | 1) != (key | 1)) {
        const size_t most = TREADLE_MOST_SAMPLED * (witnesses->has_loops ? TRIP_CHOICES : 1);
        Probe* probes = (Probe*)malloc(most * sizeof *probes);
        Touch* touches = (Touch*)malloc(most * witnesses->reach_count * sizeof *touches);
        int* counts = (int*)calloc(witnesses->reach_count, sizeof *counts);
        answer = key | 1;
        if (probes && touches && counts) {
            answer -= !find_witness(launch, witnesses, steps, width, probes, touches, counts);
            POKE(*place, answer);
        }
        free(probes), free(touches), free(counts);
    }
    free(steps);
    return answer & 1;
}
