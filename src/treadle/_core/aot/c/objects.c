/* Meshes, trees and grids have ids, which lead kernels to their records. See library/geometry/records.py. */

enum { BUCKETS = 251 };

/* The memory of a record is never freed, so that a kernel can find out an id that has outlived its object. */
typedef struct Place {
    struct Place* next;
    const Backend* backend;
    int ordinal;
    uint64_t low_bits; /* of its id: the record's address, and how many objects have had it before */
} Place;

/* The start of a `Tree` or a `Grid`. */
typedef struct Object {
    struct Object* next; /* in its bucket */
    uint64_t id;
    Place* places[2]; /* A mesh has a second, for its tree. */
    Allocation* memory;
} Object;

static Place* free_places;
static Object* objects[BUCKETS];

static char* record_at(uint64_t id) {
    return (char*)(uintptr_t)(id & ((1ull << TREADLE_ADDRESS_BITS) - TREADLE_RECORD_SIZE));
}

static Object** bucket_of(uint64_t id) { return &objects[id / TREADLE_RECORD_SIZE % BUCKETS]; }

static TreadleStatus take_place(const Device* device, Place** taken) {
    lock_shared();
    Place** link = &free_places;
    while (*link && ((*link)->backend != device->backend || (*link)->ordinal != device->ordinal)) link = &(*link)->next;
    if ((*taken = *link)) *link = (*taken)->next;
    unlock_shared();
    if (*taken) return TREADLE_OK;
    char* memory;
    TRY(device->backend->allocate(device, 2 * TREADLE_RECORD_SIZE, &memory));
    if (((uintptr_t)memory + 2 * TREADLE_RECORD_SIZE) >> TREADLE_ADDRESS_BITS)
        return fail(TREADLE_RUNTIME_ERROR, "the device's addresses are too large for geometry ids");
    if (!(*taken = (Place*)malloc(sizeof **taken))) return out_of_memory(sizeof **taken);
    const Place fresh = {NULL, device->backend, device->ordinal, (uintptr_t)record_at((uintptr_t)memory + TREADLE_RECORD_SIZE)};
    **taken = fresh;
    return TREADLE_OK;
}

static TreadleStatus publish(const Device* device, uint64_t id, const void* record, size_t bytes) {
    return device->backend->copy(device, record_at(id), record, bytes);
}

/* Kernels on any stream may still be using it. */
static TreadleStatus destroy_object(const Device* device, Object* object) {
    TreadleStatus status = device->backend->wait(device, true);
    for (int k = 0; k < 2 && object->places[k] && !status; ++k) {
        Place* place = object->places[k];
        status = device->backend->clear(device, record_at(place->low_bits), TREADLE_RECORD_SIZE);
        if (!status) status = device->backend->wait(device, false);
        if (++place->low_bits % TREADLE_RECORD_SIZE == 0) {
            free(place);
            continue;
        }
        lock_shared();
        place->next = free_places, free_places = place;
        unlock_shared();
    }
    release_all(&object->memory, device);
    free(object);
    return status;
}

/* `fill` gives the zeroed object its id and its contents. Kernels on any stream can use it when this returns. */
static TreadleStatus create_object(Launch* call, size_t bytes, TreadleStatus (*fill)(Launch* call, Object* object)) {
    const Device* device = call->device;
    Object* object = (Object*)calloc(1, bytes);
    if (!object) return out_of_memory(bytes);
    TreadleStatus status = take_place(device, &object->places[0]);
    if (!status) status = fill(call, object);
    if (!status) status = device->backend->wait(device, false);
    if (status) return destroy_object(device, object), status;
    lock_shared();
    object->next = *bucket_of(object->id), *bucket_of(object->id) = object;
    unlock_shared();
    call->result = object->id;
    return TREADLE_OK;
}

static Object** link_to(uint64_t id) {
    Object** link = bucket_of(id);
    while (*link && (*link)->id != id) link = &(*link)->next;
    return link;
}

/* That of the first argument, once `run_on_object` has found it. */
static Object* object_of(const Launch* call) { return (Object*)call->object; }

static TreadleStatus run_on_object(Launch* call, const char* kind, uint64_t (*sealed)(uint64_t low_bits, bool is_cpu),
                                   TreadleStatus (*run)(Launch* call)) {
    Device* device = call->device;
    uint64_t id;
    memcpy(&id, call->arguments, sizeof id);
    lock_shared();
    Object* object = *link_to(id);
    unlock_shared();
    const Place* place = object ? object->places[0] : NULL;
    REQUIRE(place && id == sealed(place->low_bits, !place->backend->is_cuda),
            "%llu is not the id of a %s that this library has made and not yet freed", (unsigned long long)id, kind);
    for (int k = 0; k < call->kernel->count; ++k)
        REQUIRE(call->kernel->parameters[k].role == VALUE || !call->values[k] ||
                    (device->backend == place->backend && device->ordinal == place->ordinal),
                "argument '%s' of '%s' must be on the device of the %s", call->kernel->parameters[k].name,
                call->kernel->name, kind);
    device->backend = place->backend, device->ordinal = place->ordinal;
    call->object = object;
    return run_on_device(call, run);
}

static TreadleStatus free_object(Launch* call) {
    Object* object = object_of(call);
    lock_shared();
    *link_to(object->id) = object->next;
    unlock_shared();
    return destroy_object(call->device, object);
}

static TreadleStatus make_table(Allocation** list, const Device* device, int64_t length, size_t element_bytes, Array* table) {
    memset(table, 0, sizeof *table);
    table->shape[0] = (int32_t)length, table->strides[0] = (int64_t)element_bytes;
    return allocate_in(list, device, (size_t)length * element_bytes, &table->data);
}

static TreadleStatus make_scratch(Device* device, int64_t length, size_t element_bytes, Array* table) {
    return make_table(&device->scratch, device, length, element_bytes, table);
}

static size_t table_bytes(const Array* table) { return (size_t)table->shape[0] * (size_t)table->strides[0]; }

/* The building kernels are compiled for contiguous arrays. With a `length` of -1, any will do. */
static TreadleStatus check_line(const Launch* call, const Array* line, int64_t length) {
    const Kernel* kernel = call->kernel;
    const Parameter* parameter = kernel->parameters;
    while (call->arguments + parameter->offset != (const char*)line) ++parameter;
    REQUIRE_OF_ARGUMENT(line->strides[0] == (int64_t)element_bytes(parameter), TREADLE_VALUE_ERROR, "it is not contiguous");
    REQUIRE_OF_ARGUMENT(length < 0 || line->shape[0] == length, TREADLE_VALUE_ERROR, "it has %d elements instead of %lld",
                        line->shape[0], (long long)length);
    return TREADLE_OK;
}

static TreadleStatus start_builder(const Launch* call, const Build* builds, int64_t threads, const void* arguments,
                                   size_t bytes) {
    Launch launch;
    memset(&launch, 0, sizeof launch);
    launch.kernel = call->kernel, launch.device = call->device, launch.build = &builds[call->device->backend->is_cuda];
    launch.threads = launch.extents[0] = threads;
    launch.ndim = launch.extents[1] = launch.extents[2] = launch.extents[3] = 1;
    memcpy(launch.arguments, arguments, bytes);
    return threads ? run_forward(&launch) : TREADLE_OK;
}
