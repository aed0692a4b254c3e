/* Takes a call from its arguments to the device. */

static bool equal(const uint32_t* a, const uint32_t* b) { return !memcmp(a, b, 3 * sizeof *a); }
static bool divides(const uint32_t* a, const uint32_t* b) { return !(b[0] % a[0] || b[1] % a[1] || b[2] % a[2]); }

static TreadleStatus check_fields(TreadleLaunchConfig* config);

static TreadleStatus check_config(TreadleLaunchConfig* config) {
    const uint32_t *cluster = config->cluster, *preferred = config->preferred_cluster;
    TRY(check_fields(config));
    REQUIRE(volume(config->block) <= 1024, "LaunchConfig.block must have at most 1024 threads");
    REQUIRE(!config->has_cluster || divides(cluster, config->grid), "LaunchConfig.cluster must divide the grid");
    if (!config->has_preferred_cluster) return TREADLE_OK;
    REQUIRE(config->has_cluster, "LaunchConfig.preferred_cluster needs a cluster to stand in for");
    REQUIRE(divides(cluster, preferred) && divides(preferred, config->grid) && preferred[2] == cluster[2],
            "LaunchConfig.preferred_cluster must be a multiple of the cluster, have its z, and divide the grid");
    return TREADLE_OK;
}

static TreadleStatus check_blocks(const Launch* launch) {
    const Kernel* kernel = launch->kernel;
    const Build* build = launch->build;
    const TreadleLaunchConfig* config = &launch->config;
    REQUIRE_OF_LAUNCH(!build->cooperates || !launch->has_config || equal(config->block, build->block),
                      "it was compiled for blocks of (%u, %u, %u) threads", build->block[0], build->block[1],
                      build->block[2]);
    if (!build->syncs_grid) return TREADLE_OK;
    REQUIRE_OF_LAUNCH(config->has_cooperative && config->cooperative,
                      "it calls wp.grid_sync(), which needs a cooperative launch");
    REQUIRE_OF_LAUNCH((launch->threads - 1) / volume(config->block) < volume(config->grid),
                      "it calls wp.grid_sync(), so its grid must hold all its threads");
    return TREADLE_OK;
}

__attribute__((unused)) static TreadleStatus run_forward(Launch* launch) {
    return launch->device->backend->start(launch, launch->build->code);
}

static TreadleStatus launch_kernel(const Kernel* kernel, const void* const* values, const TreadleDim* dim,
                                   const TreadleLaunchConfig* given) {
    TreadleLaunchConfig config;
    memset(&config, 0, sizeof config);
    REQUIRE_OF_LAUNCH(given || !kernel->config_process || kernel->config_process == getpid(),
                      "its exported config holds a stream, event or array of the process that exported it; "
                      "export it without those, or pass a config");
    if (given) config = *given;
    else if (kernel->configure) kernel->configure(&config);
    if (given || kernel->configure) TRY(check_config(&config));
    Device device = {NULL, 0, config.has_stream, config.stream, NULL, NULL};
    Launch launch;
    TRY(pack_arguments(&launch, &device, kernel, values));
    launch.has_config = given || kernel->configure;
    launch.config = config;
    launch.build = &kernel->builds[device.backend->is_cuda];
    TreadleDim chosen = {0, {0}};
    if (!dim) TRY(choose_dim(&launch, &chosen));
    TRY(pack_dim(&launch, dim ? *dim : chosen));
    TRY(check_blocks(&launch));
    return launch.threads ? run_on_device(&launch, kernel->run) : TREADLE_OK;
}

/* For a function that is no launch. Its `run` goes to the device itself, which an id may choose. */
static TreadleStatus call_function(const Kernel* kernel, const void* const* values, void* stream, uint64_t* result) {
    Device device = {NULL, 0, stream != NULL, stream, NULL, NULL};
    Launch launch;
    if (kernel->has_result && !result) return fail(TREADLE_TYPE_ERROR, "'%s' needs a place for its id", kernel->name);
    TRY(pack_arguments(&launch, &device, kernel, values));
    TRY(kernel->run(&launch));
    if (kernel->has_result) *result = launch.result;
    return TREADLE_OK;
}
