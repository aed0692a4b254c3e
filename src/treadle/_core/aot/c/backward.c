/* Runs a backward pass, after its recorder if it has one. See aot/backward.py. */

/* What a kernel does with a tensor that goes with one of its arrays. */
typedef enum {
    READS,   /* nothing else */
    UPDATES, /* for the caller to see */
    SPOILS   /* so it gets a copy */
} Use;

/* A list of them ends with a parameter of 0. */
typedef struct {
    int parameter, owner;
    size_t pointer; /* where the kernel wants the address, among its arguments */
    Use use;
    bool is_optional; /* Zeros stand in for it. */
} Companion;

typedef struct {
    const char* refusal; /* if there is no such pass, why */
    const void *code, *recorder;
    const Companion *companions, *recorder_copies;
    size_t journal, rows; /* the offsets of these arrays */
    int64_t cell_bytes;
    int32_t* known_rows; /* the most that the journal has needed */
} Pass;

typedef struct {
    int forward_count; /* of the parameters */
    bool (*depends_on_order)(const Launch* launch, const void* code); /* or NULL, if threads never do */
    const void* forward;
    Pass usual, ordered;
} Gradient;

static TreadleStatus require_apart(const Launch* launch, int count) {
    const Kernel* kernel = launch->kernel;
    for (const Parameter* written = kernel->parameters; written < kernel->parameters + count; ++written) {
        if (!written->is_written) continue;
        const View view = view_of(launch, written);
        const Span span = span_of(&view);
        REQUIRE_OF_LAUNCH(!span.overlaps_itself, "'%s' is written and overlaps itself", written->name);
        for (const Parameter* other = kernel->parameters; other < kernel->parameters + count; ++other) {
            if (other == written || other->role == VALUE || other->role == INDICES) continue;
            const View other_view = view_of(launch, other);
            const Span other_span = span_of(&other_view);
            REQUIRE_OF_LAUNCH(!spans_meet(&span, &other_span), "'%s' is written and shares memory with '%s'; pass a copy",
                              written->name, other->name);
        }
    }
    return TREADLE_OK;
}

static TreadleStatus copy_view(const Device* device, const View* to, const View* from) {
    const Span span = span_of(to);
    if (!span.is_dense || !have_one_layout(to, from)) return device->backend->rearrange(device, to, from);
    return device->backend->copy(device, to->array.data, from->array.data, span.end - span.begin);
}

/* Kernels find its elements by the strides of its owner, so one with other strides gets a stand-in. */
static TreadleStatus attach(Launch* into, const Launch* launch, const Companion* companion) {
    const Kernel* kernel = launch->kernel;
    const Parameter *parameter = &kernel->parameters[companion->parameter], *owner = &kernel->parameters[companion->owner];
    const View given = view_of(launch, parameter);
    const bool is_given = launch->values[companion->parameter] != NULL;
    View laid = view_of(launch, owner);
    const Span span = span_of(&laid);
    Device* device = launch->device;
    REQUIRE_OF_ARGUMENT(is_given || companion->is_optional || !span.begin, TREADLE_TYPE_ERROR,
                        "there is none, and the gradient needs values of '%s' that the kernel overwrites", owner->name);
    for (int axis = 0; is_given && axis < laid.ndim; ++axis)
        REQUIRE_OF_ARGUMENT(given.array.shape[axis] == laid.array.shape[axis], TREADLE_VALUE_ERROR,
                            "its shape has %d on axis %d, and that of '%s' has %d", given.array.shape[axis], axis,
                            owner->name, laid.array.shape[axis]);
    if (!span.begin || (is_given && companion->use != SPOILS && have_one_layout(&laid, &given))) {
        laid.array.data = given.array.data;
    } else {
        REQUIRE_OF_ARGUMENT(!is_given || !(span.overlaps_itself || (companion->use == UPDATES && span_of(&given).overlaps_itself)),
                            TREADLE_VALUE_ERROR, "its elements are not shared as those of '%s' are", owner->name);
        char* memory;
        TRY(allocate_in(&device->scratch, device, span.end - span.begin, &memory));
        laid.array.data = memory + ((uintptr_t)laid.array.data - span.begin);
        TRY(is_given ? copy_view(device, &laid, &given) : device->backend->clear(device, memory, span.end - span.begin));
    }
    memcpy(into->arguments + companion->pointer, &laid.array.data, sizeof laid.array.data);
    return TREADLE_OK;
}

static TreadleStatus hand_back(const Launch* from, const Launch* launch, const Companion* companion) {
    const View given = view_of(launch, &launch->kernel->parameters[companion->parameter]);
    View laid = view_of(launch, &launch->kernel->parameters[companion->owner]);
    memcpy(&laid.array.data, from->arguments + companion->pointer, sizeof laid.array.data);
    const bool is_needed = companion->use == UPDATES && count_elements(&given) && laid.array.data != given.array.data;
    return is_needed ? copy_view(launch->device, &given, &laid) : TREADLE_OK;
}

/* It starts with the rows that earlier passes needed, and runs again if they are too few. */
static TreadleStatus write_journal(Launch* backward, const Launch* launch, const Pass* pass) {
    const Kernel* kernel = launch->kernel;
    Device* device = launch->device;
    Array *journal = (Array*)(backward->arguments + pass->journal), *counter = (Array*)(backward->arguments + pass->rows);
    REQUIRE_OF_LAUNCH(launch->threads <= INT32_MAX, "it has too many threads for the journal of its gradient");
    journal->shape[1] = (int32_t)launch->threads;
    journal->strides[0] = launch->threads * pass->cell_bytes, journal->strides[1] = pass->cell_bytes;
    counter->shape[0] = 1, counter->strides[0] = sizeof(int32_t);
    TRY(allocate_in(&device->scratch, device, sizeof(int32_t), &counter->data));
    for (int32_t needed = __atomic_load_n(pass->known_rows, __ATOMIC_RELAXED); needed > journal->shape[0];) {
        journal->shape[0] = needed;
        TRY(allocate_in(&device->scratch, device, (size_t)needed * (size_t)journal->strides[0], &journal->data));
        TRY(device->backend->clear(device, counter->data, sizeof needed));
        Launch recording = *backward;
        for (const Companion* each = pass->recorder_copies; each->parameter; ++each) TRY(attach(&recording, launch, each));
        TRY(device->backend->start(&recording, pass->recorder));
        TRY(device->backend->copy(device, &needed, counter->data, sizeof needed));
        TRY(device->backend->wait(device, false));
        if (needed > journal->shape[0]) __atomic_store_n(pass->known_rows, needed, __ATOMIC_RELAXED);
    }
    return TREADLE_OK;
}

static TreadleStatus run_backward(Launch* launch) {
    const Kernel* kernel = launch->kernel;
    const Gradient* gradient = (const Gradient*)launch->build->code;
    TRY(require_apart(launch, gradient->forward_count));
    const bool is_ordered = gradient->depends_on_order && gradient->depends_on_order(launch, gradient->forward);
    const Pass* pass = is_ordered ? &gradient->ordered : &gradient->usual;
    if (pass->refusal) return fail(TREADLE_RUNTIME_ERROR, "cannot launch kernel '%s': %s", kernel->name, pass->refusal);
    Launch backward = *launch;
    for (const Companion* each = pass->companions; each->parameter; ++each) TRY(attach(&backward, launch, each));
    if (pass->recorder) TRY(write_journal(&backward, launch, pass));
    if (pass->code) TRY(launch->device->backend->start(&backward, pass->code));
    for (const Companion* each = pass->companions; each->parameter; ++each) TRY(hand_back(&backward, launch, each));
    return TREADLE_OK;
}
