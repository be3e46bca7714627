/* Stands in for libnccl, or with RCCL defined for librccl. It passes each call by its name to our CUDA
 * or HIP library, which has the streams and the memory. src/nccl has the calls, and refuses those that
 * it lacks.
 *
 * That library is opened only at the first call. HIP's learns its version from the name that first opens
 * it, and that must be the program's.
 */

#include <dlfcn.h>

#ifdef RCCL
#define LIBRARY "libamdhip64.so"
#else
#define LIBRARY "libcuda.so.1"
#endif

#define SYSTEM_ERROR 2

/* No call takes more than nine arguments. Each fits a word, but for an ID. */
typedef long Entry(const char *name, const long arguments[9]);

struct id {
    char bytes[128];
};

static long pass_on(const char *name, const long arguments[9]) {
    static Entry *_Atomic entry;
    if (!entry) {
        void *library = dlopen(LIBRARY, RTLD_NOW);
        entry = library ? (Entry *)dlsym(library, "evenbeat_nccl") : 0;
    }
    if (entry) return entry(name, arguments);
    int gives_text = !__builtin_strcmp(name, "ncclGetErrorString") || !__builtin_strcmp(name, "ncclGetLastError");
    return gives_text ? (long)"evenbeat's " LIBRARY " did not open" : SYSTEM_ERROR;
}

/* Profilers wrap each call, and reach it by a second name. */
#define SECOND_NAME(name) extern __typeof__(name) p##name __attribute__((alias(#name)));

#define CALL(name)                                                                      \
    long name(long a, long b, long c, long d, long e, long f, long g, long h, long i) { \
        return pass_on(#name, (long[]){a, b, c, d, e, f, g, h, i});                     \
    }                                                                                   \
    SECOND_NAME(name)

#define CALL_WITH_ID(name)                                                      \
    long name(long comm, long ranks, struct id id, long rank, long config) {    \
        return pass_on(#name, (long[9]){comm, ranks, (long)&id, rank, config}); \
    }                                                                           \
    SECOND_NAME(name)

/* Every symbol of NCCL 2.32. */
CALL_WITH_ID(ncclCommInitRank) CALL_WITH_ID(ncclCommInitRankConfig)
CALL(ncclAllGather) CALL(ncclAllGatherConfig) CALL(ncclAllReduce) CALL(ncclAllReduceConfig)
CALL(ncclAlltoAll) CALL(ncclAlltoAllConfig) CALL(ncclBcast) CALL(ncclBroadcast)
CALL(ncclBroadcastConfig) CALL(ncclCommAbort) CALL(ncclCommCount) CALL(ncclCommCuDevice)
CALL(ncclCommDeregister) CALL(ncclCommDestroy) CALL(ncclCommFinalize) CALL(ncclCommGetAsyncError)
CALL(ncclCommGetUniqueId) CALL(ncclCommGrow) CALL(ncclCommInitAll) CALL(ncclCommInitRankScalable)
CALL(ncclCommMemStats) CALL(ncclCommQueryProperties) CALL(ncclCommRegister) CALL(ncclCommResume)
CALL(ncclCommRevoke) CALL(ncclCommShrink) CALL(ncclCommSplit) CALL(ncclCommSuspend)
CALL(ncclCommUserRank) CALL(ncclCommWindowDeregister) CALL(ncclCommWindowRegister)
CALL(ncclDevCommCreate) CALL(ncclDevCommDestroy) CALL(ncclGather) CALL(ncclGatherConfig)
CALL(ncclGetCftDeviceLeInfo) CALL(ncclGetErrorString) CALL(ncclGetLastError)
CALL(ncclGetLsaDevicePointer) CALL(ncclGetLsaMultimemDevicePointer)
CALL(ncclGetMultimemDeviceLeInfo) CALL(ncclGetMultimemDevicePointer) CALL(ncclGetPeerDeviceLeInfo)
CALL(ncclGetPeerDevicePointer) CALL(ncclGetUniqueId) CALL(ncclGetVersion)
CALL(ncclGinBarrierCreateRequirement) CALL(ncclGinInboxA2ACreateRequirement)
CALL(ncclGinOutboxCreateRequirement) CALL(ncclGroupEnd) CALL(ncclGroupSimulateEnd)
CALL(ncclGroupStart) CALL(ncclLLA2ACalcSlots) CALL(ncclLLA2ACreateRequirement)
CALL(ncclLsaBarrierCreateRequirement) CALL(ncclMemAlloc) CALL(ncclMemFree) CALL(ncclParamBind)
CALL(ncclParamDumpAll) CALL(ncclParamGet) CALL(ncclParamGetAllParameterKeys) CALL(ncclParamGetI16)
CALL(ncclParamGetI32) CALL(ncclParamGetI64) CALL(ncclParamGetI8) CALL(ncclParamGetParameter)
CALL(ncclParamGetStr) CALL(ncclParamGetU16) CALL(ncclParamGetU32) CALL(ncclParamGetU64)
CALL(ncclParamGetU8) CALL(ncclPutSignal) CALL(ncclRecv) CALL(ncclRedOpCreatePreMulSum)
CALL(ncclRedOpDestroy) CALL(ncclReduce) CALL(ncclReduceConfig) CALL(ncclReduceScatter)
CALL(ncclReduceScatterConfig) CALL(ncclResetDebugInit) CALL(ncclResetDebugInitInternal)
CALL(ncclScatter) CALL(ncclScatterConfig) CALL(ncclSend) CALL(ncclSetEncryption) CALL(ncclSignal)
CALL(ncclTeamCft) CALL(ncclTeamCftMultimem) CALL(ncclTeamLsa) CALL(ncclTeamRail)
CALL(ncclTeamRankToLsa) CALL(ncclTeamRankToWorld) CALL(ncclTeamWorld) CALL(ncclWaitSignal)
CALL(ncclWinGetUserPtr)

#ifdef RCCL
CALL(mscclLoadAlgo) CALL(mscclRunAlgo) CALL(mscclUnloadAlgo) CALL(ncclAllReduceWithBias)
CALL(ncclAllToAll) CALL(ncclAllToAllv) CALL(ncclAlltoAllv)

/* It has C++'s linkage, and takes a map of strings. */
long dump(void) __asm__("_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_"
                        "St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE");
long dump(void) { return pass_on("ncclCommDump", (long[9]){0}); }
#endif
