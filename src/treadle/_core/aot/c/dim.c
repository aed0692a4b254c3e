/* Decides the threads of a launch, from `dim` or from what passes/analysis/thread_range.py has found out. */

static int64_t threads_for(const Launch* launch, const Extent* extent) {
    int32_t bound;
    memcpy(&bound, launch->arguments + extent->offset, sizeof bound);
    const int64_t length = bound - extent->shift;
    return length > 0 ? (length - 1) / extent->scale + 1 : 0;
}

static TreadleStatus count_threads(const Launch* launch, int axis, int64_t* threads) {
    const Kernel* kernel = launch->kernel;
    const Extent *first = launch->build->extents[axis], *longest = first;
    REQUIRE_OF_LAUNCH(first, "it needs a dim, as its arrays do not tell how many threads it takes");
    *threads = 0;
    for (const Extent* extent = first; extent->scale; ++extent) {
        const Parameter* parameter = &kernel->parameters[extent->parameter];
        const int64_t count = threads_for(launch, extent);
        REQUIRE_OF_ARGUMENT(launch->values[extent->parameter] || !extent->is_limit, TREADLE_TYPE_ERROR,
                            "there is none, and every thread indexes it");
        if (extent->is_needed && count > *threads) *threads = count, longest = extent;
    }
    for (const Extent* extent = first; extent->scale; ++extent) {
        const int64_t count = threads_for(launch, extent);
        if (!extent->is_limit || count >= *threads) continue;
        /* An array that is too short for the first is a bad index. A longer one leaves open what was meant. */
        return fail(longest == first ? TREADLE_INDEX_ERROR : TREADLE_VALUE_ERROR,
                    "cannot launch kernel '%s': '%s' calls for %lld threads, but index %lld is out of bounds for array "
                    "'%s'; give a dim to run fewer",
                    kernel->name, kernel->parameters[longest->parameter].name, (long long)*threads,
                    (long long)(count + extent->shift), kernel->parameters[extent->parameter].name);
    }
    return TREADLE_OK;
}

/* A configuration states a number of threads, which serves a kernel that has one index and gives each to a thread. */
static TreadleStatus choose_dim(const Launch* launch, TreadleDim* dim) {
    const Kernel* kernel = launch->kernel;
    const Build* build = launch->build;
    dim->ndim = build->axes ? build->axes : 1;
    dim->extents[0] = build->cooperates ? volume(build->block) : 1;
    if (launch->has_config && build->axes <= 1 && (!build->block_axes || volume(build->block) == 1)) {
        REQUIRE_OF_LAUNCH(volume(launch->config.grid) <= INT32_MAX, "its grid has too many threads for one axis");
        dim->extents[0] = volume(launch->config.grid) * volume(launch->config.block);
        return TREADLE_OK;
    }
    for (int axis = 0; axis < build->axes; ++axis) TRY(count_threads(launch, axis, &dim->extents[axis]));
    return TREADLE_OK;
}

/* Where a thread index chooses a tile, each of its values gets a block, as from `wp.launch_tiled`. */
static TreadleStatus pack_dim(Launch* launch, TreadleDim dim) {
    const Kernel* kernel = launch->kernel;
    const Build* build = launch->build;
    const int64_t width = volume(build->block);
    bool splits_blocks = false;
    const int most_axes = build->cooperates ? MOST_AXES : build->axes + !build->axes;
    while (dim.ndim > most_axes && dim.ndim <= MOST_AXES && dim.extents[dim.ndim - 1] == 1) --dim.ndim;
    REQUIRE_OF_LAUNCH(dim.ndim >= 1 && dim.ndim <= most_axes, "dim cannot have %d axes; it takes %s%d", dim.ndim,
                      most_axes > 1 ? "from 1 to " : "", most_axes);
    if (dim.ndim < MOST_AXES && build->block_axes >> (dim.ndim - 1) & 1 && build->lanes_may_repeat)
        dim.extents[dim.ndim++] = width;
    launch->ndim = dim.ndim;
    launch->threads = 1;
    for (int axis = MOST_AXES - 1; axis >= 0; --axis) {
        const int64_t extent = launch->extents[axis] = axis < dim.ndim ? dim.extents[axis] : 1;
        REQUIRE_OF_LAUNCH(
            extent >= 0 && extent <= INT32_MAX && !(extent && launch->threads > (INT64_MAX >> 1) / extent),
            "dim cannot have %lld on axis %d", (long long)extent, axis);
        if (axis < dim.ndim && build->block_axes >> axis & 1 && launch->threads % width) splits_blocks = true;
        launch->threads *= extent;
    }
    REQUIRE_OF_LAUNCH(!launch->threads || !(splits_blocks || (build->needs_whole_blocks && launch->threads % width)),
                      "its tiles need whole blocks, so it needs a dim that ends in %lld", (long long)width);
    return TREADLE_OK;
}
