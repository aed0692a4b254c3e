// Drops two particles onto a ramp, and then raises the ramp. It calls what kernels.py exports.
#include <cstdio>
#include <cstdlib>

#include "contact.h"
#include "motion.h"

static void check(TreadleStatus status, const char* (*last_error)()) {
    if (status == TREADLE_OK) return;
    std::fprintf(stderr, "%s\n", last_error());
    std::exit(1);
}

static DLTensor tensor(void* data, uint8_t type, int ndim, int64_t* shape) {
    return {data, {kDLCPU, 0}, ndim, {type, 32, 1}, shape, nullptr, 0};
}

int main() {
    float corners[4][3] = {{0, 0, 0}, {4, 2, 0}, {4, 2, 4}, {0, 0, 4}};
    int32_t faces[6] = {0, 2, 1, 0, 3, 2};
    float places[2][3] = {{1, 5, 2}, {3, 5, 2}}, speeds[2][3] = {};
    int64_t four_points[] = {4, 3}, two_points[] = {2, 3}, six[] = {6};
    const DLTensor points = tensor(corners, kDLFloat, 2, four_points), indices = tensor(faces, kDLInt, 1, six);
    const DLTensor positions = tensor(places, kDLFloat, 2, two_points), velocities = tensor(speeds, kDLFloat, 2, two_points);

    uint64_t ramp;
    check(contact_mesh_create(&points, &indices, nullptr, nullptr, 0, false, nullptr, &ramp), contact_last_error);
    for (int round = 0; round < 2; ++round) {
        for (int step = 0; step < 200; ++step) {
            check(motion_fall(&positions, &velocities, 0.01f, nullptr, nullptr), motion_last_error);
            check(contact_land(ramp, &positions, &velocities, nullptr, nullptr), contact_last_error);
        }
        std::printf("The particles rest at the heights %.1f and %.1f\n", places[0][1], places[1][1]);
        for (auto& corner : corners) corner[1] += 1;
        check(contact_mesh_refit(ramp, nullptr), contact_last_error);
    }
    check(contact_mesh_free(ramp, nullptr), contact_last_error);
}
