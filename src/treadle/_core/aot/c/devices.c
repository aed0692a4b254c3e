/* What the CPU and CUDA have in common: memory, and how arrays lie in it. */

typedef struct {
    Array array;
    int ndim;
    int64_t element_bytes;
} View;

/* All of it is work on the device's stream, between `enter` and `leave`. */
typedef struct {
    bool is_cuda;
    TreadleStatus (*enter)(Device* device);
    void (*leave)(const Device* device);
    TreadleStatus (*start)(Launch* launch, const void* code);
    TreadleStatus (*allocate)(const Device* device, size_t bytes, char** data);
    void (*release)(const Device* device, char* data);
    TreadleStatus (*clear)(const Device* device, char* data, size_t bytes);
    TreadleStatus (*copy)(const Device* device, void* to, const void* from, size_t bytes); /* Either may be the host's. */
    TreadleStatus (*rearrange)(const Device* device, const View* to, const View* from);    /* of one shape */
    TreadleStatus (*wait)(const Device* device, bool for_all_streams);
} Backend;

/* NULL for a device that the export is not for. */
static const Backend* backend_of(bool is_cuda);

typedef struct Allocation {
    struct Allocation* next;
    char* data;
} Allocation;

struct Device {
    const Backend* backend;
    int ordinal;
    bool has_stream; /* from the caller */
    void *stream, *earlier_context;
    Allocation* scratch; /* which lasts until the call returns */
};

static TreadleStatus out_of_memory(size_t bytes) {
    return fail(TREADLE_RUNTIME_ERROR, "there is no memory for %llu bytes", (unsigned long long)bytes);
}

/* No bytes give NULL. */
__attribute__((unused)) static TreadleStatus allocate_in(Allocation** list, const Device* device, size_t bytes,
                                                         char** data) {
    *data = NULL;
    if (!bytes) return TREADLE_OK;
    Allocation* added = (Allocation*)calloc(1, sizeof *added);
    if (!added) return out_of_memory(sizeof *added);
    added->next = *list, *list = added;
    TRY(device->backend->allocate(device, bytes, &added->data));
    *data = added->data;
    return TREADLE_OK;
}

static void release_all(Allocation** list, const Device* device) {
    for (Allocation* first; (first = *list); free(first)) {
        if (first->data) device->backend->release(device, first->data);
        *list = first->next;
    }
}

static TreadleStatus run_on_device(Launch* launch, TreadleStatus (*run)(Launch* launch)) {
    Device* device = launch->device;
    TRY(device->backend->enter(device));
    const TreadleStatus status = run(launch);
    release_all(&device->scratch, device);
    device->backend->leave(device);
    return status;
}

/* One of a kernel's arrays. A gradient shares the `descriptor` of its array. A list ends with a row of zeros. */
typedef struct {
    size_t pointer, descriptor; /* offsets in the arguments */
    int ndim;
    int64_t element_bytes;
    bool is_written, is_updated /* by atomics */, is_only_updated;
} Slot;

static View view_at(const Launch* launch, const Slot* slot) {
    View view = {*(const Array*)(launch->arguments + slot->descriptor), slot->ndim, slot->element_bytes};
    memcpy(&view.array.data, launch->arguments + slot->pointer, sizeof view.array.data);
    return view;
}

static int64_t count_elements(const View* view) {
    int64_t count = 1;
    for (int axis = 0; axis < view->ndim; ++axis) count *= view->array.shape[axis];
    return count;
}

/* The bytes that an array reaches over. An empty one has none. */
typedef struct {
    uintptr_t begin, end;
    bool is_dense, overlaps_itself;
} Span;

static Span span_of(const View* view) {
    const Array* array = &view->array;
    const int64_t count = count_elements(view);
    Span span = {0, 0, false, false};
    if (!count) return span;
    span.begin = (uintptr_t)array->data, span.end = span.begin + view->element_bytes;
    for (int axis = 0; axis < view->ndim; ++axis) {
        const int64_t step = llabs(array->strides[axis]);
        int64_t covered = view->element_bytes; /* by the axes with shorter steps */
        for (int other = 0; other < view->ndim; ++other)
            if (other != axis && llabs(array->strides[other]) <= step)
                covered += llabs(array->strides[other]) * (array->shape[other] - 1);
        span.overlaps_itself |= array->shape[axis] > 1 && step < covered;
        *(array->strides[axis] < 0 ? &span.begin : &span.end) += array->strides[axis] * (array->shape[axis] - 1);
    }
    span.is_dense = !span.overlaps_itself && span.begin == (uintptr_t)array->data &&
                    span.end - span.begin == (uintptr_t)(count * view->element_bytes);
    return span;
}

static bool spans_meet(const Span* a, const Span* b) { return a->begin < b->end && b->begin < a->end; }

__attribute__((unused)) static bool have_one_layout(const View* a, const View* b) {
    for (int axis = 0; axis < a->ndim; ++axis)
        if (a->array.shape[axis] != b->array.shape[axis] ||
            (a->array.shape[axis] > 1 && a->array.strides[axis] != b->array.strides[axis]))
            return false;
    return a->ndim == b->ndim && a->element_bytes == b->element_bytes;
}

/* It guards the little that calls share, and is never held for long. A child of fork gets it unlocked. */
static pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_shared(void) { pthread_mutex_lock(&shared_lock); }
static void unlock_shared(void) { pthread_mutex_unlock(&shared_lock); }

__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock_shared, unlock_shared, unlock_shared); }
