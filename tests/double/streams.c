/* Streams and events. Work runs only when the host waits for it, or for something that is ordered after it. */
#include "double.h"

#include <limits.h>

CUstream streams;
static CUevent events;
static unsigned long submitted;

CUstream new_stream(CUcontext context, unsigned flags, int priority) {
    CUstream stream = calloc(1, sizeof *stream);
    *stream = (struct CUstream_st){context, streams, .flags = flags, .priority = priority};
    return streams = stream;
}

CUstream find_stream(CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) return current->null_stream;
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream == handle && !stream->is_destroyed) return stream;
    return NULL;
}

bool is_event(CUevent event) {
    for (CUevent known = events; known; known = known->next)
        if (known == event) return true;
    return false;
}

void append(Queue* queue, Work work) {
    Work* added = malloc(sizeof *added);
    *added = work;
    added->number = ++submitted;
    *(queue->first ? &queue->last->next : &queue->first) = added;
    queue->last = added;
}

static bool has_work(CUstream stream, unsigned long number) {
    return stream && stream->queue.first && stream->queue.first->number <= number;
}

static void drain(CUstream stream, unsigned long number) {
    while (has_work(stream, number)) {
        Work* work = stream->queue.first;
        stream->queue.first = work->next;
        const CUcontext caller = current;
        current = stream->context;
        ++stream->running;
        work->run(work);
        --stream->running;
        current = caller;
        free(work->owned);
        free(work);
    }
}

static void finish(CUstream stream, unsigned long number) {
    if (!has_work(stream, number)) return;
    open_device_memory(true);
    drain(stream, number);
    open_device_memory(false);
}

void drain_context(CUcontext context) {
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == context) finish(stream, ULONG_MAX);
}

/* In the middle of a cooperative launch: runs one that is next on another stream, as a GPU with room for both may. */
void overlap_cooperative_launch(void) {
    static bool is_overlapping;
    for (CUstream stream = streams; stream && !is_overlapping; stream = stream->next) {
        const Work* next = stream->queue.first;
        if (stream->running || stream->context != current || !next || !next->is_cooperative) continue;
        is_overlapping = true;
        drain(stream, next->number);
        is_overlapping = false;
        return;
    }
}

static void run_wait(Work* work) { drain(work->source, work->value); }

static void order_after(CUstream stream, CUstream other, unsigned long number) {
    if (other != stream && has_work(other, number))
        append(&stream->queue, (Work){run_wait, .source = other, .value = number});
}

/* The null stream and the blocking streams wait for each other. */
static CUresult order_with_null_stream(CUstream stream) {
    const CUstream null_stream = stream->context->null_stream;
    if (stream != null_stream && !stream->flags) order_after(stream, null_stream, submitted);
    for (CUstream other = streams; other && stream == null_stream; other = other->next) {
        if (other->context != stream->context || other->flags) continue;
        if (other->capture) return spoil(other->capture);
        order_after(stream, other, submitted);
    }
    return CUDA_SUCCESS;
}

#define ON_STREAM                                \
    IN_CONTEXT;                                  \
    const CUstream stream = find_stream(handle); \
    REQUIRE(stream, INVALID_HANDLE)

CUresult submit(CUstream handle, Work work) {
    const CUstream stream = find_stream(handle);
    note(", \"stream\": %zu", (size_t)handle);
    REQUIRE(stream && stream->context == current, INVALID_HANDLE);
    REQUIRE(!stream->capture || !stream->capture->is_spoilt, STREAM_CAPTURE_INVALIDATED);
    if (!stream->capture) TRY(order_with_null_stream(stream));
    work.before = stream->follows;
    append(stream->capture ? &stream->capture->queue : &stream->queue, work);
    if (stream->capture) stream->follows = joined((Nodes){}, &stream->capture->queue.last, 1);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
    IN_CONTEXT;
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    *stream = new_stream(current, flags, priority);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
    ON_STREAM;
    REQUIRE(handle, INVALID_HANDLE);
    stream->is_destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned* flags) {
    ON_STREAM;
    *flags = stream->flags;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream handle, int* priority) {
    ON_STREAM;
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    ON_STREAM;
    if (stream->capture) return spoil(stream->capture);
    TRY(order_with_null_stream(stream));
    finish(stream, ULONG_MAX);
    return current->failure;
}

/* Work is unfinished when it is first asked about, and finished the next time. */
static CUresult query(CUstream stream, unsigned long number) {
    const bool was_busy = has_work(stream, number);
    finish(stream, number);
    return was_busy ? CUDA_ERROR_NOT_READY : current->failure;
}

CUresult cuStreamQuery(CUstream handle) {
    ON_STREAM;
    return stream->capture ? spoil(stream->capture) : query(stream, ULONG_MAX);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    ON_STREAM;
    REQUIRE(is_event(event), INVALID_HANDLE);
    REQUIRE(!flags || stream->capture, ILLEGAL_STATE);
    if (flags) return CUDA_SUCCESS;
    if (event->capture) {
        REQUIRE(event->capture->origin, CAPTURED_EVENT);
        REQUIRE(!stream->capture || stream->capture == event->capture, STREAM_CAPTURE_MERGE);
        REQUIRE(stream != stream->context->null_stream, STREAM_CAPTURE_IMPLICIT);
        stream->follows = joined(stream->capture ? stream->follows : (Nodes){}, event->follows.at, event->follows.count);
        stream->capture = event->capture;
        return CUDA_SUCCESS;
    }
    REQUIRE(!stream->capture || !event->stream, STREAM_CAPTURE_ISOLATION);
    if (stream == stream->context->null_stream) TRY(order_with_null_stream(stream));
    order_after(stream, event->stream, event->number);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
    *event = malloc(sizeof **event);
    **event = (struct CUevent_st){events, current, flags};
    events = *event;
    return CUDA_SUCCESS;
}

#define ON_EVENT \
    IN_CONTEXT;  \
    REQUIRE(is_event(event), INVALID_HANDLE)

CUresult cuEventDestroy(CUevent event) {
    ON_EVENT;
    CUevent* link = &events;
    while (*link != event) link = &(*link)->next;
    *link = event->next;
    return CUDA_SUCCESS;
}

void record(CUevent event, CUstream stream) {
    event->stream = stream;
    event->number = ++submitted;
    event->capture = stream->capture;
    event->follows = stream->follows;
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream handle, unsigned flags) {
    ON_STREAM;
    REQUIRE(is_event(event) && event->context == stream->context, INVALID_HANDLE);
    REQUIRE(!flags || stream->capture, ILLEGAL_STATE);
    if (!stream->capture) TRY(order_with_null_stream(stream));
    record(event, stream);
    if (flags) event->capture = NULL;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ON_EVENT;
    REQUIRE(!event->capture, CAPTURED_EVENT);
    return query(event->stream, event->number);
}

CUresult cuEventSynchronize(CUevent event) {
    ON_EVENT;
    REQUIRE(!event->capture, CAPTURED_EVENT);
    finish(event->stream, event->number);
    return current->failure;
}

/* Time is counted in submissions. */
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent event) {
    ON_EVENT;
    REQUIRE(is_event(start) && start->stream && event->stream, INVALID_HANDLE);
    REQUIRE(!((start->flags | event->flags) & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
    REQUIRE(!has_work(start->stream, start->number) && !has_work(event->stream, event->number), NOT_READY);
    *milliseconds = (long)(event->number - start->number);
    return CUDA_SUCCESS;
}
