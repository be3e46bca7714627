// A module that needs no header, for any compiler and target.

__attribute__((device)) int base = 40;

extern "C" __attribute__((global)) void stamp(int* out, int addend) {
    out[__builtin_amdgcn_workgroup_id_x() * 4 + __builtin_amdgcn_workitem_id_x()] = base + addend;
}
