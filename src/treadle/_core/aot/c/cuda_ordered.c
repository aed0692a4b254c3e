/* Launches a kernel whose atomics are deterministic, by the steps of runtime/cuda/ordered_launch.py. */

typedef struct {
    int64_t per_thread;
    bool adds_floats, takes_slots;
    size_t offset; /* of the `Records` that follow its arguments */
} RecordDemand;

/* As in cuda/prelude/records.cuh and ordered_sums.cu. */
enum { MERGE, SUM_CHUNKS, APPLY };

typedef struct {
    char *at, *count;
    int64_t capacity;
} RecordList;

typedef struct {
    RecordList list;
    char* spare;
    int64_t action, length;
} Step;

static TreadleStatus make_records(Device* device, int64_t capacity, Step* step) {
    const size_t bytes = (size_t)capacity * TREADLE_RECORD_BYTES;
    TRY(allocate_in(&device->scratch, device, 8 + 2 * bytes, &step->list.count));
    step->list.at = step->list.count + 8, step->spare = step->list.at + bytes, step->list.capacity = capacity;
    return clear_on_cuda(device, step->list.count, 8);
}

static TreadleStatus take_step(const Device* device, Step* step, int action, int64_t length) {
    step->action = action, step->length = length;
    return send_helper(device, ORDERED_SUMS, step->list.capacity, step);
}

static TreadleStatus sort_records(const Device* device, Step* step) {
    for (int64_t length = 1; length < step->list.capacity; length *= 2) {
        TRY(take_step(device, step, MERGE, length));
        char* merged = step->spare;
        step->spare = step->list.at, step->list.at = merged;
    }
    return TREADLE_OK;
}

static TreadleStatus send_with_records(Launch* launch, const CudaCode* code, const Step* sums, const Step* slots,
                                       char* turns, bool is_counting) {
    const struct {
        RecordList sums, slots;
        char* turns;
        int64_t is_counting;
    } records = {sums->list, slots->list, turns, is_counting};
    Launch extended = *launch;
    memcpy(extended.arguments + ((const RecordDemand*)code->demand)->offset, &records, sizeof records);
    return send_kernel(launch->device, code, launch->config, extended.fault_record);
}

static TreadleStatus start_in_order(Launch* launch, const void* record) {
    const Kernel* kernel = launch->kernel;
    const CudaCode* code = (const CudaCode*)record;
    const RecordDemand* demand = (const RecordDemand*)code->demand;
    Device* device = launch->device;
    const int64_t width = launch->build->cooperates ? volume(launch->build->block) : 1;
    const int64_t threads = divide_up(launch->threads, width) * width;
    REQUIRE_OF_LAUNCH(!launch->config.has_programmatic_event,
                      "a programmatic_event would fire before its atomics are ordered");
    REQUIRE_OF_LAUNCH(!demand->per_thread || threads <= INT32_MAX / demand->per_thread,
                      "its atomics need more than 2**31 - 1 records");
    const int64_t needed = threads * demand->per_thread;
    const int64_t capacity = needed > TREADLE_FEWEST_RECORDS ? needed : TREADLE_FEWEST_RECORDS;
    Step sums;
    TRY(make_records(device, capacity, &sums));
    Step slots = sums;
    char* turns = NULL;
    if (demand->takes_slots) {
        TRY(make_records(device, capacity, &slots));
        TRY(allocate_in(&device->scratch, device, 4 * (size_t)threads, &turns));
        TRY(send_with_records(launch, code, &sums, &slots, turns, true));
        TRY(sort_records(device, &slots));
    }
    TRY(send_with_records(launch, code, &sums, &slots, turns, false));
    if (!demand->adds_floats) return TREADLE_OK;
    TRY(sort_records(device, &sums));
    TRY(take_step(device, &sums, SUM_CHUNKS, TREADLE_SUMMED_CHUNK));
    return take_step(device, &sums, APPLY, TREADLE_SUMMED_CHUNK);
}
