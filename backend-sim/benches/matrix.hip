// The product of square matrices whose size is a multiple of 16, with a thread for each element.
#define KERNEL extern "C" __attribute__((global)) void

#define PLACE                                                                              \
    unsigned x = __builtin_amdgcn_workitem_id_x(), y = __builtin_amdgcn_workitem_id_y();   \
    unsigned column = __builtin_amdgcn_workgroup_id_x() * 16 + x;                          \
    unsigned row = __builtin_amdgcn_workgroup_id_y() * 16 + y

KERNEL plain(const float* a, const float* b, float* product, unsigned size) {
    PLACE;
    float sum = 0;
    for (unsigned k = 0; k < size; k++) sum += a[row * size + k] * b[k * size + column];
    product[row * size + column] = sum;
}

__attribute__((device)) static void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "workgroup");
    __builtin_amdgcn_s_barrier();
}

KERNEL tiled(const float* a, const float* b, float* product, unsigned size) {
    PLACE;
    __attribute__((shared)) float left[16][16], right[16][16];
    float sum = 0;
    for (unsigned start = 0; start < size; start += 16) {
        left[y][x] = a[row * size + start + x];
        right[y][x] = b[(start + y) * size + column];
        sync_block();
        for (unsigned k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
        sync_block();
    }
    product[row * size + column] = sum;
}
