/* Asks amdsmi about each GPU, as PyTorch and XLA do, while HIP holds some of the first one's memory.
 *
 *   managed AMDSMI SERIAL PID LIMIT
 *
 * The last three are offsets in this version's amdsmi_asic_info_t, amdsmi_proc_info_t and amdsmi_power_info_t.
 */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CALL(library, name, ...) ((int (*)())dlsym(library, #name))(__VA_ARGS__)

int main(int count, char **arguments) {
    void *smi = count == 5 ? dlopen(arguments[1], RTLD_NOW) : NULL, *sockets[4], *memory;
    unsigned gpus = 4, one = 1;
    if (!smi || CALL(smi, amdsmi_init, 2L)) return 1;
    if (CALL(dlopen("libamdhip64.so.7", RTLD_NOW), hipMalloc, &memory, 64L << 20)) return 2;
    CALL(smi, amdsmi_get_socket_handles, &gpus, sockets);
    for (unsigned i = 0; i < gpus; i++) {
        void *gpu, *same;
        uint64_t place;
        unsigned mebibytes[4];
        char asic[1024];
        size_t written = sizeof asic;
        memset(asic, '?', sizeof asic);
        CALL(smi, amdsmi_get_processor_handles, sockets[i], &one, &gpu);
        CALL(smi, amdsmi_get_gpu_device_bdf, gpu, &place);
        CALL(smi, amdsmi_get_processor_handle_from_bdf, place, &same);
        CALL(smi, amdsmi_get_gpu_vram_usage, gpu, mebibytes);
        if (CALL(smi, amdsmi_get_gpu_asic_info, gpu, asic) || same != gpu) return 3;
        while (asic[written - 1] == '?') written--;
        unsigned power[64] = {0}, users[512] = {0}, room = 2;
        if (CALL(smi, amdsmi_get_power_info, gpu, power)) return 4;
        if (CALL(smi, amdsmi_get_gpu_process_list, gpu, &room, users)) return 5;
        if (room != (i == 0) || (room && users[atoi(arguments[3]) / 4] != getpid())) return 6;
        printf("%s, %s, %zu bytes, bus %d, %u of %u MiB, limit %u W\n", asic, asic + atoi(arguments[2]),
               written, (int)(place >> 8), mebibytes[1], mebibytes[0], power[atoi(arguments[4]) / 4]);
    }
    return 0;
}
