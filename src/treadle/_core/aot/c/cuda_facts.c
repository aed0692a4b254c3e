/* Tells whether a launch may have the code that is specialised for typical ones, as cuda/fact_finder.py does. */

/* The code takes each array to be aligned, small, contiguous along its last axis, and apart from those written. */
typedef struct {
    const Slot* slots;
    /* The rest is the `ThreadMapping` of cuda/thread_mapping.py, if the code is for a grid of its own. */
    bool has_own_grid;
    int ndim, group, resident;
} Facts;

static bool is_typical(const View* view, const Span* span) {
    uint64_t bits = (uintptr_t)view->array.data, bytes = span->end - span->begin;
    for (int axis = 0; axis + 1 < view->ndim; ++axis)
        bits |= (uint64_t)view->array.strides[axis], bytes |= (uint64_t)llabs(view->array.strides[axis]);
    return view->array.strides[view->ndim - 1] == view->element_bytes && bits % TREADLE_WIDEST == 0 && bytes <= INT32_MAX;
}

static bool facts_hold(const Launch* launch, const Facts* facts) {
    Span spans[TREADLE_MOST_SLOTS];
    if (facts->has_own_grid && (launch->has_config || launch->threads > TREADLE_MOST_NUMBERED_THREADS)) return false;
    if (facts->ndim && facts->ndim != launch->ndim) return false;
    for (int k = 0; facts->slots[k].ndim; ++k) {
        const View view = view_at(launch, &facts->slots[k]);
        spans[k] = span_of(&view);
        if (!is_typical(&view, &spans[k])) return false;
        for (int j = 0; j < k; ++j)
            if ((facts->slots[k].is_written || facts->slots[j].is_written) && spans_meet(&spans[k], &spans[j])) return false;
    }
    return true;
}

/* Fills in the launch's numbering, and gives the blocks of its grid. */
static int64_t number_threads(Launch* launch, const Facts* facts, int multiprocessors) {
    const int64_t width = volume(launch->build->block);
    int64_t turns = 1;
    for (int axis = 0; axis < MOST_AXES; ++axis) {
        const int64_t extent = divide_up(launch->extents[axis], axis + 1 == launch->ndim ? facts->group : 1);
        turns *= extent;
        if (!axis) continue;
        int shift = 0;
        while ((extent - 1) >> shift) ++shift;
        launch->numbering.extents[axis - 1] = (uint32_t)extent, launch->numbering.shifts[axis - 1] = (uint32_t)shift;
        launch->numbering.factors[axis - 1] = (uint32_t)(((((int64_t)1 << shift) - extent) << 32) / extent + 1);
    }
    const int64_t blocks = divide_up(turns, width);
    launch->numbering.count = (uint32_t)(facts->ndim ? turns : blocks);
    return facts->resident ? least(blocks, multiprocessors * divide_up(facts->resident, width)) : blocks;
}
