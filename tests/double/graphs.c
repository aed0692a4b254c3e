/* Stream capture. A replay starts from the last node and runs only what that needs first, so a missing edge shows. */
#include "double.h"

struct CUuserObject_st {
    CUuserObject next; /* of the same graph */
    void* pointer;
    CUhostFn destroy;
    unsigned references;
};

static _Thread_local CUstreamCaptureMode thread_mode;

Nodes joined(Nodes nodes, const void* more, size_t count) {
    Nodes all = {malloc((nodes.count + count + 1) * sizeof(Work*)), nodes.count};
    for (size_t k = 0; k < nodes.count; ++k) all.at[k] = nodes.at[k];
    for (Work* const* each = more; count--; ++each) {
        size_t k = 0;
        while (k < all.count && all.at[k] != *each) ++k;
        if (k == all.count) all.at[all.count++] = *each;
    }
    return all;
}

static bool has_nodes(CUgraph graph, const CUgraphNode* nodes, size_t count) {
    size_t found = 0;
    for (Work* work = graph->queue.first; work; work = work->next)
        for (size_t k = 0; k < count; ++k) found += nodes[k] == (CUgraphNode)work;
    return found == count;
}

static unsigned long walks;

static void visit(Work* work, unsigned long walk, bool runs) {
    if (work->visit == walk) return;
    work->visit = walk;
    for (size_t k = work->before.count; k--;) visit(work->before.at[k], walk, runs);
    if (runs) work->run(work);
}

CUresult spoil(CUgraph capture) {
    capture->is_spoilt = true;
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a call that a capture allows");
}

CUresult forbidden_in_captures(void) {
    for (CUstream stream = streams; stream && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED; stream = stream->next)
        if (stream->capture && stream->capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED) return spoil(stream->capture);
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    ANYWHERE;
    const CUstreamCaptureMode earlier = thread_mode;
    thread_mode = *mode;
    *mode = earlier;
    return CUDA_SUCCESS;
}

static CUgraph new_graph(bool is_body) {
    static cuuint64_t count;
    const CUgraph graph = calloc(1, sizeof *graph);
    graph->id = ++count;
    graph->is_body = is_body;
    return graph;
}

static CUresult begin(CUstream handle, CUgraph graph, CUstreamCaptureMode mode) {
    const CUstream stream = find_stream(handle);
    REQUIRE(stream, INVALID_HANDLE);
    REQUIRE(stream != current->null_stream, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture = graph;
    stream->follows = (Nodes){};
    graph->origin = stream;
    graph->mode = mode;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    return begin(handle, new_graph(false), mode);
}

CUresult cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph, const CUgraphNode* before,
                                     const CUgraphEdgeData* edges, size_t count, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    return begin(handle, graph, mode);
}

#define ON_CAPTURE                               \
    IN_CONTEXT;                                  \
    const CUstream stream = find_stream(handle); \
    REQUIRE(stream, INVALID_HANDLE);             \
    const CUgraph capture = stream->capture

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    ON_CAPTURE;
    REQUIRE(capture, ILLEGAL_STATE);
    REQUIRE(capture->origin == stream, STREAM_CAPTURE_UNMATCHED);
    capture->origin = NULL;
    for (CUstream each = streams; each; each = each->next)
        if (each->capture == capture) each->capture = NULL;
    REQUIRE(!capture->is_spoilt, STREAM_CAPTURE_INVALIDATED);
    ++walks;
    for (size_t k = 0; k < stream->follows.count; ++k) visit(stream->follows.at[k], walks, false);
    for (Work* work = capture->queue.first; work; work = work->next) REQUIRE(work->visit == walks, STREAM_CAPTURE_UNJOINED);
    *graph = capture;
    return CUDA_SUCCESS;
}

static CUstreamCaptureStatus status_of(CUgraph capture) {
    if (!capture) return CU_STREAM_CAPTURE_STATUS_NONE;
    return capture->is_spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
    ON_CAPTURE;
    for (CUstream other = streams; other && stream == current->null_stream; other = other->next)
        REQUIRE(other->context != current || other->flags || !other->capture, STREAM_CAPTURE_IMPLICIT);
    *status = status_of(capture);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** before, const CUgraphEdgeData** edges, size_t* count) {
    static const CUgraphEdgeData plain_edges[4096];
    ON_CAPTURE;
    *status = status_of(capture);
    if (!capture) return CUDA_SUCCESS;
    *id = capture->id;
    *graph = capture;
    *before = (const CUgraphNode*)stream->follows.at;
    *edges = plain_edges;
    *count = stream->follows.count;
    return CUDA_SUCCESS;
}

CUresult cuStreamUpdateCaptureDependencies(CUstream handle, CUgraphNode* nodes, const CUgraphEdgeData* edges,
                                           size_t count, unsigned flags) {
    ON_CAPTURE;
    REQUIRE(capture, ILLEGAL_STATE);
    REQUIRE(has_nodes(capture, nodes, count), INVALID_VALUE);
    stream->follows = joined(flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES ? (Nodes){} : stream->follows, nodes, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edges, size_t count) {
    IN_CONTEXT;
    REQUIRE(has_nodes(graph, from, count) && has_nodes(graph, to, count), INVALID_VALUE);
    for (size_t k = 0; k < count; ++k) ((Work*)to[k])->before = joined(((Work*)to[k])->before, &from[k], 1);
    return CUDA_SUCCESS;
}

/* Not in CUDA: the number of nodes on the longest path. */
int double_depth(CUgraph graph) {
    unsigned long deepest = 0;
    for (Work* work = graph->queue.first; work; work = work->next) {
        work->number = 1;
        for (size_t k = 0; k < work->before.count; ++k)
            if (work->before.at[k]->number >= work->number) work->number = work->before.at[k]->number + 1;
        if (work->number > deepest) deepest = work->number;
    }
    return deepest;
}

static void replay_from(Work* work, unsigned long walk) {
    if (!work) return;
    replay_from(work->next, walk);
    visit(work, walk, true);
}

static void replay(CUgraph graph) { replay_from(graph->queue.first, ++walks); }

static void run_graph(Work* work) { replay(work->source); }

static void run_if(Work* work) {
    const unsigned body = !*(unsigned*)work->target;
    if (body < work->size) replay(((CUgraph*)work->source)[body]);
}

static void run_while(Work* work) {
    while (*(unsigned*)work->target && !current->failure) replay(*(CUgraph*)work->source);
}

static CUresult add_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count, Work work) {
    REQUIRE(has_nodes(graph, before, count), INVALID_VALUE);
    work.before = joined((Nodes){}, before, count);
    append(&graph->queue, work);
    *node = (CUgraphNode)graph->queue.last;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count,
                                  CUgraph child) {
    IN_CONTEXT;
    REQUIRE(!child->is_destroyed, INVALID_VALUE);
    for (Work* work = child->queue.first; work; work = work->next)
        REQUIRE(work->run != run_if && work->run != run_while, NOT_SUPPORTED);
    REQUIRE(!graph->is_body || !child->has_pageable_copies, INVALID_VALUE);
    graph->has_pageable_copies |= child->has_pageable_copies;
    return add_node(node, graph, before, count, (Work){run_graph, .source = child});
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle* handle, CUgraph graph, CUcontext context,
                                        unsigned initial, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(graph && context == current, INVALID_VALUE);
    *handle = (CUgraphConditionalHandle)calloc(1, sizeof(unsigned));
    return CUDA_SUCCESS;
}

CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, const CUgraphEdgeData* edges,
                        size_t count, CUgraphNodeParams* parameters) {
    IN_CONTEXT;
    CUDA_CONDITIONAL_NODE_PARAMS* branch = &parameters->conditional;
    REQUIRE(parameters->type == CU_GRAPH_NODE_TYPE_CONDITIONAL && branch->ctx == current, INVALID_VALUE);
    const bool is_if = branch->type == CU_GRAPH_COND_TYPE_IF;
    REQUIRE(branch->size == 1 || (branch->size == 2 && is_if && driver_version() >= 12080), INVALID_VALUE);
    branch->phGraph_out = calloc(branch->size, sizeof(CUgraph));
    for (unsigned body = 0; body < branch->size; ++body) branch->phGraph_out[body] = new_graph(true);
    const Work work = {is_if ? run_if : run_while, .target = (void*)branch->handle, branch->phGraph_out, branch->size};
    return add_node(node, graph, before, count, work);
}

/* The versions without data for edges. */

CUresult cuStreamGetCaptureInfo_before_12030(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                             CUgraph* graph, const CUgraphNode** before, size_t* count) {
    const CUgraphEdgeData* edges;
    return cuStreamGetCaptureInfo(handle, status, id, graph, before, &edges, count);
}

CUresult cuStreamUpdateCaptureDependencies_before_12030(CUstream handle, CUgraphNode* nodes, size_t count,
                                                        unsigned flags) {
    return cuStreamUpdateCaptureDependencies(handle, nodes, NULL, count, flags);
}

CUresult cuGraphAddDependencies_before_12030(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                             size_t count) {
    return cuGraphAddDependencies(graph, from, to, NULL, count);
}

CUresult cuGraphAddNode_before_12030(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count,
                                     CUgraphNodeParams* parameters) {
    return cuGraphAddNode(node, graph, before, NULL, count, parameters);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
    IN_CONTEXT;
    REQUIRE(!nodes && !graph->is_destroyed, INVALID_VALUE);
    *count = 0;
    for (Work* work = graph->queue.first; work; work = work->next) ++*count;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy, unsigned count, unsigned flags) {
    ANYWHERE;
    REQUIRE(count && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, INVALID_VALUE);
    *object = malloc(sizeof **object);
    **object = (struct CUuserObject_st){NULL, pointer, destroy, count};
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    ANYWHERE;
    REQUIRE(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, INVALID_VALUE); /* all that the double has */
    object->next = graph->objects;
    graph->objects = object;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* runnable, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(!graph->is_destroyed && !graph->origin, INVALID_VALUE);
    *runnable = memcpy(new_graph(false), graph, sizeof *graph);
    for (CUuserObject each = graph->objects; each; each = each->next) ++each->references;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream handle) {
    ON_CAPTURE;
    REQUIRE(!((CUgraph)runnable)->is_destroyed, INVALID_VALUE);
    return capture ? spoil(capture) : submit(handle, (Work){run_graph, .source = runnable});
}

static CUresult destroy(CUgraph graph) {
    REQUIRE(!graph->is_destroyed, INVALID_VALUE);
    graph->is_destroyed = true;
    for (CUuserObject each = graph->objects; each; each = each->next)
        if (!--each->references) each->destroy(each->pointer);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT;
    return destroy(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec runnable) {
    IN_CONTEXT;
    return destroy((CUgraph)runnable);
}
