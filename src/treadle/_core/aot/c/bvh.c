/* As accel/bvh.py. */

typedef struct {
    Tree tree;
    Array groups; /* the caller's */
} Bvh;

static TreadleStatus fit_bvh(const Launch* call, const Tree* tree) {
    for (int level = tree->levels - 1; level >= 0; --level)
        TRY(run_fit_bvh(call, 1 << level, tree->nodes, tree->visits, tree->tasks, level, tree->links, tree->sources[0],
                        tree->sources[1], tree->boxes));
    return TREADLE_OK;
}

static TreadleStatus build_bvh(const Launch* call, const Bvh* bvh) {
    TRY(shape_tree(call, &bvh->tree, &bvh->groups));
    return fit_bvh(call, &bvh->tree);
}

static TreadleStatus fill_bvh(Launch* call, Object* object) {
    const BvhCreate* given = (const BvhCreate*)call->arguments;
    Bvh* bvh = (Bvh*)object;
    Tree* tree = &bvh->tree;
    TreeRecord record;
    TRY(check_line(call, &given->lowers, -1));
    TRY(check_line(call, &given->uppers, given->lowers.shape[0]));
    tree->sources[0] = given->lowers, tree->sources[1] = given->uppers, bvh->groups = given->groups;
    tree->gather = run_gather_boxes, tree->leaf_size = given->leaf_size ? given->leaf_size : 1;
    TRY(make_tree(call, tree, given->lowers.shape[0], &given->groups, false, false, &record));
    object->id = record.id;
    return build_bvh(call, bvh);
}

static TreadleStatus create_bvh(Launch* call) { return create_object(call, sizeof(Bvh), fill_bvh); }
static TreadleStatus refit_bvh(Launch* call) { return fit_bvh(call, (const Tree*)object_of(call)); }
static TreadleStatus rebuild_bvh(Launch* call) { return build_bvh(call, (const Bvh*)object_of(call)); }
