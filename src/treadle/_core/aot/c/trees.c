/* The launches of accel/tree.py and accel/morton.py. A `Tree` is a BVH or a mesh. */

typedef struct Tree {
    Object object;
    int32_t leaf_size, levels;
    Array nodes, links, boxes, triangles, groups, first_items, dipoles, tasks, visits;
    Array sources[2]; /* the caller's points and indices, or lower and upper corners */
    TreadleStatus (*gather)(const Launch* call, int64_t threads, Array one, Array other, bool renumber, Array items);
} Tree;

static TreadleStatus make_tree(const Launch* call, Tree* tree, int32_t count, const Array* groups, bool is_mesh,
                               bool has_dipoles, TreeRecord* record) {
    static const int tasking[2][2] = TREADLE_TREE_TASKS; /* the items of a task, and the most levels above them */
    const Device* device = call->device;
    const int* rule = tasking[device->backend->is_cuda];
    const int64_t most_nodes = count ? 2 * (int64_t)count - 1 : 0;
    Allocation** memory = &tree->object.memory;
    REQUIRE(count <= TREADLE_MOST_ITEMS, "a tree holds at most %d boxes or triangles, got %d", TREADLE_MOST_ITEMS, count);
    REQUIRE(tree->leaf_size > 0, "leaf_size must be positive, or 0 for the default; got %d", tree->leaf_size);
    TRY(check_line(call, groups, groups->data ? count : -1));
    for (tree->levels = count > 0; tree->levels <= rule[1] && count / rule[0] >> tree->levels;) ++tree->levels;
    TRY(make_table(memory, device, most_nodes, NODE_BYTES, &tree->nodes));
    TRY(make_table(memory, device, count, sizeof(int32_t), &tree->links));
    TRY(make_table(memory, device, tree->leaf_size > 1 && !is_mesh ? count : 0, NODE_BYTES, &tree->boxes));
    TRY(make_table(memory, device, is_mesh ? count : 0, TRIANGLE_BYTES, &tree->triangles));
    TRY(make_table(memory, device, groups->shape[0], sizeof(int32_t), &tree->groups));
    TRY(make_table(memory, device, most_nodes, sizeof(int32_t), &tree->first_items));
    TRY(make_table(memory, device, has_dipoles ? most_nodes : 0, DIPOLE_BYTES, &tree->dipoles));
    TRY(make_table(memory, device, (int64_t)1 << tree->levels, TASK_BYTES, &tree->tasks));
    TRY(make_table(memory, device, most_nodes, VISIT_BYTES, &tree->visits));
    memset(record, 0, sizeof *record);
    record->id = sealed_bvh(tree->object.places[is_mesh]->low_bits, !device->backend->is_cuda);
    record->nodes = (uintptr_t)tree->nodes.data, record->links = (uintptr_t)tree->links.data;
    record->boxes = (uintptr_t)tree->boxes.data, record->triangles = (uintptr_t)tree->triangles.data;
    record->groups = (uintptr_t)tree->groups.data, record->first_items = (uintptr_t)tree->first_items.data;
    record->dipoles = (uintptr_t)tree->dipoles.data, record->count = count;
    return publish(device, record->id, record, sizeof *record);
}

/* By group, and along a space-filling curve if there is room for `codes`. */
static TreadleStatus sort_items(const Launch* call, Array items, Array groups, Array codes) {
    static const float nowhere[6] = {INFINITY, INFINITY, INFINITY, INFINITY, INFINITY, INFINITY};
    Device* device = call->device;
    const int32_t count = items.shape[0];
    Array bounds, keys, order;
    if (codes.data) {
        TRY(make_scratch(device, 2, sizeof nowhere / 2, &bounds));
        TRY(device->backend->copy(device, bounds.data, nowhere, sizeof nowhere));
        TRY(run_bound_centres(call, count, items, bounds));
        TRY(run_encode(call, count, items, bounds, codes));
    }
    TRY(make_scratch(device, 2 * count, sizeof(int64_t), &keys));
    TRY(make_scratch(device, 2 * count, sizeof(int32_t), &order));
    TRY(run_pair_keys(call, count, groups, codes, keys, order));
    TRY(sort_bits(call, run_count_int64, run_move_int64, keys, order, count, codes.data ? 0 : 32,
                  groups.data ? 64 : TREADLE_CURVE_BITS));
    return run_unpair_keys(call, count, keys, order, groups, codes, items);
}

/* The nodes get no boxes yet. */
static TreadleStatus shape_tree(const Launch* call, const Tree* tree, const Array* groups) {
    Device* device = call->device;
    const int32_t count = tree->links.shape[0];
    const bool by_curve = device->backend->is_cuda;
    Array items = tree->boxes, codes, drafts;
    if (!count) return TREADLE_OK;
    if (!items.data) TRY(make_scratch(device, count, NODE_BYTES, &items));
    TRY(make_scratch(device, by_curve ? count : 0, sizeof(int32_t), &codes));
    TRY(make_scratch(device, tree->nodes.shape[0], DRAFT_BYTES, &drafts));
    TRY(tree->gather(call, count, tree->sources[0], tree->sources[1], true, items));
    TRY(device->backend->copy(device, tree->groups.data, groups->data, table_bytes(&tree->groups)));
    if (by_curve || tree->groups.data) TRY(sort_items(call, items, tree->groups, codes));
    if (!by_curve && tree->groups.data) TRY(tree->gather(call, count, tree->sources[0], tree->sources[1], false, items));
    TRY(device->backend->clear(device, tree->tasks.data, table_bytes(&tree->tasks)));
    for (int level = 0; level < tree->levels; ++level)
        TRY(run_split_level(call, 1 << level, drafts, items, tree->tasks, tree->visits, tree->groups, codes,
                            tree->leaf_size, level));
    for (int level = tree->levels - 2; level >= 0; --level) TRY(run_add_sizes(call, 1 << level, tree->tasks, level));
    return run_pack(call, tree->tasks.shape[0] - 1, drafts, items, tree->tasks, tree->visits, tree->nodes, tree->links,
                    tree->first_items);
}
