/* Calls the kernel that export_kernel.py exports. */
#include <stdio.h>

#include "kernels.h"

int main(void) {
    float positions[2][3] = {{0, 10, 0}, {0, 20, 0}}, velocities[2][3] = {{0}};
    int64_t shape[2] = {2, 3};
    const DLTensor p = {positions, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
    const DLTensor v = {velocities, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
    for (int step = 0; step < 1000; ++step) {
        if (kernels_fall(&p, &v, 0.001f, NULL, NULL) != TREADLE_OK) {
            fprintf(stderr, "%s\n", kernels_last_error());
            return 1;
        }
    }
    printf("After a second, the heights are %.1f and %.1f\n", positions[0][1], positions[1][1]);
    return 0;
}
