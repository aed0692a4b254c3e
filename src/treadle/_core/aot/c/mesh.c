/* As accel/mesh.py. */

static TreadleStatus fit_mesh(const Launch* call, const Tree* tree) {
    for (int level = tree->levels - 1; level >= 0; --level)
        TRY(run_fit_mesh(call, 1 << level, tree->nodes, tree->visits, tree->tasks, level, tree->links, tree->object.id,
                         tree->sources[1], tree->triangles));
    for (int level = tree->levels - 1; level >= 0 && tree->dipoles.data; --level)
        TRY(run_fit_dipoles(call, 1 << level, tree->nodes, tree->visits, tree->tasks, level, tree->triangles, tree->dipoles));
    return TREADLE_OK;
}

static TreadleStatus check_corners(const Device* device, const Array* indices, int32_t points) {
    int32_t* corners = (int32_t*)malloc(table_bytes(indices) + 1);
    if (!corners) return out_of_memory(table_bytes(indices));
    TreadleStatus status = device->backend->copy(device, corners, indices->data, table_bytes(indices));
    if (!status) status = device->backend->wait(device, false);
    for (int32_t k = 0; !status && k < indices->shape[0]; ++k)
        if (corners[k] < 0 || corners[k] >= points)
            status = fail(TREADLE_VALUE_ERROR, "face %d of a mesh has the index %d, with only %d points", k / 3, corners[k], points);
    free(corners);
    return status;
}

static TreadleStatus fill_mesh(Launch* call, Object* object) {
    const MeshCreate* given = (const MeshCreate*)call->arguments;
    const Device* device = call->device;
    const int32_t points = given->points.shape[0], corners = given->indices.shape[0];
    Tree* tree = (Tree*)object;
    MeshRecord record;
    TRY(check_line(call, &given->points, -1));
    TRY(check_line(call, &given->indices, -1));
    TRY(check_line(call, &given->velocities, given->velocities.data ? points : -1));
    REQUIRE(corners % 3 == 0, "the indices of a mesh come in threes, one for each corner; got %d", corners);
    TRY(check_corners(device, &given->indices, points));
    tree->sources[0] = record.points = given->points, tree->sources[1] = record.indices = given->indices;
    tree->gather = run_gather_faces, tree->leaf_size = given->leaf_size ? given->leaf_size : TREADLE_MESH_LEAF_SIZE;
    record.velocities = given->velocities;
    record.id = object->id = sealed_mesh(object->places[0]->low_bits, !device->backend->is_cuda);
    TRY(take_place(device, &object->places[1]));
    TRY(make_tree(call, tree, corners / 3, &given->groups, true, given->support_winding_number, &record.tree));
    TRY(publish(device, record.id, &record, sizeof record));
    TRY(shape_tree(call, tree, &given->groups));
    return fit_mesh(call, tree);
}

static TreadleStatus create_mesh(Launch* call) { return create_object(call, sizeof(Tree), fill_mesh); }
static TreadleStatus refit_mesh(Launch* call) { return fit_mesh(call, (const Tree*)object_of(call)); }
