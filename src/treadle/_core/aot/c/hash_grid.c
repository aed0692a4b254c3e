/* As accel/hash_grid.py. */

typedef struct {
    Object object;
    int32_t dims[3], capacity;
    Array lines, starts, keys, order, groups;
} Grid;

/* Until the next build, kernels see no points. */
static TreadleStatus make_room(const Device* device, Grid* grid, int32_t count) {
    const int64_t rows = (int64_t)grid->dims[1] * grid->dims[2], wanted = least((int64_t)count * 5 / 4 + 1, INT32_MAX / 2);
    Allocation** memory = &grid->object.memory;
    GridRecord empty;
    memset(&empty, 0, sizeof empty);
    empty.id = grid->object.id, grid->capacity = 0;
    TRY(publish(device, empty.id, &empty, sizeof empty));
    release_all(memory, device);
    TRY(make_table(memory, device, rows, sizeof(int32_t), &grid->lines));
    TRY(make_table(memory, device, 1 + least(wanted, rows), ((size_t)grid->dims[0] + 1) * sizeof(int32_t), &grid->starts));
    TRY(make_table(memory, device, 2 * wanted, sizeof(int32_t), &grid->keys));
    TRY(make_table(memory, device, 2 * wanted, sizeof(int32_t), &grid->order));
    TRY(make_table(memory, device, wanted, sizeof(int32_t), &grid->groups));
    grid->starts.shape[1] = grid->dims[0] + 1, grid->starts.strides[1] = sizeof(int32_t);
    grid->capacity = (int32_t)wanted;
    return TREADLE_OK;
}

static TreadleStatus sort_points(const Launch* call, const Grid* grid, Array points, double inverse_width, Array groups) {
    static const int32_t chunks[2] = TREADLE_GRID_CHUNKS;
    const int32_t count = points.shape[0], chunk = chunks[call->device->backend->is_cuda];
    int cell_bits = 0;
    while ((grid->dims[0] * grid->dims[1] * grid->dims[2] - 1) >> cell_bits) ++cell_bits;
    if (groups.data) { /* The second sort keeps this order within each cell. */
        TRY(run_order_by_group(call, count, groups, grid->keys, grid->order));
        TRY(sort_bits(call, run_count_int32, run_move_int32, grid->keys, grid->order, count, 0, 32));
    }
    TRY(run_find_cells(call, count, points, grid->dims, inverse_width, groups.data != NULL, grid->keys, grid->order));
    TRY(sort_bits(call, run_count_int32, run_move_int32, grid->keys, grid->order, count, 0, cell_bits));
    TRY(run_index_rows(call, divide_up(count, chunk), grid->keys, count, chunk, grid->lines, grid->starts));
    return groups.data ? run_gather_groups(call, count, groups, grid->order, grid->groups) : TREADLE_OK;
}

static TreadleStatus build_grid(const Launch* call, Grid* grid, const Array* points, double radius, const Array* groups) {
    const Device* device = call->device;
    const int32_t count = points->shape[0];
    TRY(check_line(call, points, -1));
    TRY(check_line(call, groups, groups->data ? count : -1));
    REQUIRE(radius > 0 && radius < (double)INFINITY, "the cell width of a hash grid must be positive and finite, got %g", radius);
    REQUIRE(count <= INT32_MAX / 2, "a hash grid holds at most %d points, got %d", INT32_MAX / 2, count);
    if (count > grid->capacity || !grid->capacity) TRY(make_room(device, grid, count));
    TRY(device->backend->clear(device, grid->lines.data, table_bytes(&grid->lines)));
    TRY(device->backend->clear(device, grid->starts.data, (size_t)grid->starts.strides[0]));
    if (count) TRY(sort_points(call, grid, *points, 1 / radius, *groups));
    GridRecord record;
    memset(&record, 0, sizeof record);
    memcpy(record.dims, grid->dims, sizeof record.dims);
    record.id = grid->object.id, record.count = count, record.inverse_width = 1 / radius, record.coordinate_bits = 32;
    record.lines = (uintptr_t)grid->lines.data, record.starts = (uintptr_t)grid->starts.data;
    record.points = (uintptr_t)grid->order.data, record.groups = groups->data ? (uintptr_t)grid->groups.data : 0;
    return publish(device, record.id, &record, sizeof record);
}

static TreadleStatus fill_grid(Launch* call, Object* object) {
    const HashGridCreate* given = (const HashGridCreate*)call->arguments;
    const int32_t* dims = given->dims;
    REQUIRE(dims[0] > 0 && dims[1] > 0 && dims[2] > 0 && (double)dims[0] * dims[1] * dims[2] < INT32_MAX,
            "a hash grid has from 1 to %d cells, got %d x %d x %d", INT32_MAX - 1, dims[0], dims[1], dims[2]);
    memcpy(((Grid*)object)->dims, dims, sizeof given->dims);
    object->id = sealed_hash_grid(object->places[0]->low_bits, !call->device->backend->is_cuda);
    return build_grid(call, (Grid*)object, &given->points, given->radius, &given->groups);
}

static TreadleStatus create_hash_grid(Launch* call) { return create_object(call, sizeof(Grid), fill_grid); }

static TreadleStatus rebuild_hash_grid(Launch* call) {
    const HashGridRebuild* given = (const HashGridRebuild*)call->arguments;
    return build_grid(call, (Grid*)object_of(call), &given->points, given->radius, &given->groups);
}
