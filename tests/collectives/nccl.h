// As much of NCCL's interface as the tests and the benchmark use, so that they build without its header.
#pragma once

#include <hip/hip_runtime.h>

typedef struct ncclComm* ncclComm_t;
struct ncclUniqueId {
    char internal[128];
};
// The first version, in which only `blocking` can be set.
struct ncclConfig_t {
    size_t size = sizeof(ncclConfig_t);
    unsigned magic = 0xcafebeef, version = 21400;
    int blocking = 1;
};

struct ncclCommProperties_t {
    size_t size = sizeof(ncclCommProperties_t);
    unsigned magic = 0xcafebeef, version = 22902;
    int rank, nRanks, cudaDev, nvmlDev;
    bool deviceApiSupport = true, multimemSupport = true;
};

enum ncclResult_t {
    ncclSuccess,
    ncclInvalidArgument = 4,
    ncclInvalidUsage,
    ncclRemoteError,
    ncclInProgress
};
enum ncclRedOp_t : int { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg };
enum ncclDataType_t {
    ncclInt8,
    ncclInt32 = 2,
    ncclInt64 = 4,
    ncclFloat16 = 6,
    ncclFloat32,
    ncclFloat64,
    ncclBfloat16,
    ncclFloat8e4m3,
    ncclFloat8e5m2
};
enum ncclScalarResidence_t { ncclScalarDevice, ncclScalarHostImmediate };

extern "C" {
ncclResult_t ncclGetUniqueId(ncclUniqueId*);
ncclResult_t ncclCommInitRank(ncclComm_t*, int ranks, ncclUniqueId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t*, int ranks, ncclUniqueId, int rank, ncclConfig_t*);
ncclResult_t ncclCommInitAll(ncclComm_t*, int count, const int* devices);
ncclResult_t ncclCommSplit(ncclComm_t, int colour, int key, ncclComm_t*, ncclConfig_t*);
ncclResult_t ncclCommShrink(ncclComm_t, int* excluded, int count, ncclComm_t*, ncclConfig_t*, int flags);
ncclResult_t ncclCommDestroy(ncclComm_t);
ncclResult_t ncclCommAbort(ncclComm_t);
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t*);
ncclResult_t ncclCommCount(ncclComm_t, int*);
ncclResult_t ncclCommUserRank(ncclComm_t, int*);
ncclResult_t ncclCommQueryProperties(ncclComm_t, ncclCommProperties_t*);
ncclResult_t ncclCommWindowRegister(ncclComm_t, void*, size_t, void** window, int flags);
const char* ncclGetLastError(ncclComm_t);
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t*, void*, ncclDataType_t, ncclScalarResidence_t, ncclComm_t);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();

#define BUFFERS const void* from, void* to, size_t count, ncclDataType_t
ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t, ncclComm_t, hipStream_t);
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t, int root, ncclComm_t, hipStream_t);
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t, ncclComm_t, hipStream_t);
ncclResult_t ncclBroadcast(BUFFERS, int root, ncclComm_t, hipStream_t);
ncclResult_t ncclGather(BUFFERS, int root, ncclComm_t, hipStream_t);
ncclResult_t ncclScatter(BUFFERS, int root, ncclComm_t, hipStream_t);
ncclResult_t ncclAllGather(BUFFERS, ncclComm_t, hipStream_t);
ncclResult_t ncclAlltoAll(BUFFERS, ncclComm_t, hipStream_t);
#undef BUFFERS
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int to, ncclComm_t, hipStream_t);
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int from, ncclComm_t, hipStream_t);
ncclResult_t ncclAllToAllv(const void*, const size_t* counts, const size_t* starts, void*, const size_t*,
                           const size_t*, ncclDataType_t, ncclComm_t, hipStream_t);
}
