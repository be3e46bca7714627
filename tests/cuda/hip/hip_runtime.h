// As much of HIP on CUDA as this repository's HIP programs use. Most names differ only in their
// prefix, and `build-hip.sh` writes those into "renamed.h".
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#define HIP_SYMBOL(name) name
#define hipCtx_t CUcontext
#define hipDeviceProp_t cudaDeviceProp
#define hipDeviceAttribute_t cudaDeviceAttr
#define hipPointerAttribute_t cudaPointerAttributes
#define hipGraphExecUpdateResult cudaGraphExecUpdateResult
#define hipDeviceAttributeConcurrentManagedAccess cudaDevAttrConcurrentManagedAccess
#define hipDeviceAttributeHostNativeAtomicSupported cudaDevAttrHostNativeAtomicSupported
#define hipDeviceAttributeMultiprocessorCount cudaDevAttrMultiProcessorCount
#define hipErrorInvalidContext cudaErrorDeviceUninitialized
#define hipErrorInvalidHandle cudaErrorInvalidResourceHandle
#define hipErrorNotFound cudaErrorSymbolNotFound
#define hipErrorOutOfMemory cudaErrorMemoryAllocation
#define hipHostFree cudaFreeHost
#define hipHostMallocPortable cudaHostAllocPortable
#define hipHostMallocMapped cudaHostAllocMapped
#define hipHostMallocCoherent cudaHostAllocMapped
#define hipHostMallocNonCoherent cudaHostAllocMapped
#define make_hipExtent make_cudaExtent
#define make_hipPitchedPtr make_cudaPitchedPtr
#define hipCtxDestroy(context) cudaError_t(cuCtxDestroy(context))
#define hipCtxPopCurrent(context) cudaError_t(cuCtxPopCurrent(context))
#define hipMemsetD32(to, ...) cudaError_t(cuMemsetD32(CUdeviceptr(to), __VA_ARGS__))
#define hipMemsetD32Async(to, ...) cudaError_t(cuMemsetD32Async(CUdeviceptr(to), __VA_ARGS__))
#define hipMemsetD16Async(to, ...) cudaError_t(cuMemsetD16Async(CUdeviceptr(to), __VA_ARGS__))
#define hipMemGetAddressRange(start, size, at) \
    cudaError_t(cuMemGetAddressRange((CUdeviceptr*)(start), size, CUdeviceptr(at)))
#define hipMemAllocationProp CUmemAllocationProp
#define hipMemGenericAllocationHandle_t CUmemGenericAllocationHandle
#define hipMemAccessDesc CUmemAccessDesc
#define hipMemAccessFlags CUmemAccess_flags
#define hipMemAccessFlagsProtNone CU_MEM_ACCESS_FLAGS_PROT_NONE
#define hipMemAccessFlagsProtRead CU_MEM_ACCESS_FLAGS_PROT_READ
#define hipMemAccessFlagsProtReadWrite CU_MEM_ACCESS_FLAGS_PROT_READWRITE
#define hipMemAllocationTypePinned CU_MEM_ALLOCATION_TYPE_PINNED
#define hipMemLocationTypeDevice CU_MEM_LOCATION_TYPE_DEVICE
#define hipMemAddressReserve(start, size, ...) cudaError_t(cuMemAddressReserve((CUdeviceptr*)(start), size, 0, 0, 0))
#define hipMemAddressFree(start, size) cudaError_t(cuMemAddressFree(CUdeviceptr(start), size))
#define hipMemCreate(...) cudaError_t(cuMemCreate(__VA_ARGS__))
#define hipMemRelease(handle) cudaError_t(cuMemRelease(handle))
#define hipMemMap(start, ...) cudaError_t(cuMemMap(CUdeviceptr(start), __VA_ARGS__))
#define hipMemUnmap(start, size) cudaError_t(cuMemUnmap(CUdeviceptr(start), size))
#define hipMemSetAccess(start, ...) cudaError_t(cuMemSetAccess(CUdeviceptr(start), __VA_ARGS__))
#define hipGraphInstantiate(instance, graph, ...) cudaGraphInstantiate(instance, graph)
#if CUDA_VERSION >= 13000
#define hipCtxCreate(context, flags, device) cudaError_t(cuCtxCreate(context, nullptr, flags, device))
#define hipGraphAddDependencies(graph, from, to, count) \
    cudaGraphAddDependencies(graph, from, to, nullptr, count)
#define hipGraphGetEdges(graph, from, to, count) cudaGraphGetEdges(graph, from, to, nullptr, count)
#else
#define hipCtxCreate(...) cudaError_t(cuCtxCreate(__VA_ARGS__))
#define hipGraphAddDependencies cudaGraphAddDependencies
#define hipGraphGetEdges cudaGraphGetEdges
#endif

template <class T> cudaError_t hipHostMalloc(T** out, size_t bytes, unsigned flags = 0) {
    return cudaHostAlloc((void**)out, bytes, flags);
}

inline cudaError_t hipMemcpyWithStream(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                       cudaStream_t stream) {
    cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, stream);
    return error ? error : cudaStreamSynchronize(stream);
}

inline cudaError_t hipExtLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                      size_t shared, cudaStream_t stream, cudaEvent_t start,
                                      cudaEvent_t stop, int) {
    cudaEventRecord(start, stream);
    cudaError_t error = cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
    return error ? error : cudaEventRecord(stop, stream);
}

inline cudaError_t hipGraphExecUpdate(cudaGraphExec_t instance, cudaGraph_t graph,
                                      cudaGraphNode_t* bad, cudaGraphExecUpdateResult* result) {
    cudaGraphExecUpdateResultInfo info = {};
    cudaError_t error = cudaGraphExecUpdate(instance, graph, &info);
    *bad = info.errorNode, *result = info.result;
    return error;
}

#ifdef __CUDA_ARCH__
inline __device__ int load_acquire(const volatile int* word) {
    int value = *word;
    __threadfence_system();
    return value;
}
#define __atomic_load_n(word, order) load_acquire((const volatile int*)(word))
#define __atomic_store_n(word, value, order) (__threadfence_system(), *(volatile int*)(word) = (value))
#endif

#include "renamed.h"
