//! The calls that need no work here, and those that fail.

use crate::abi::Status;

// These ignore their arguments, which C's calling convention allows.
macro_rules! answer {
    ($status:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            $status
        }
    )*};
}

// All memory is coherent and open to both agents, all work is timed, and queues take turns.
answer! { Status::OK =>
    hsa_amd_agents_allow_access hsa_amd_coherency_set_type hsa_amd_profiling_async_copy_enable
    hsa_amd_profiling_set_profiler_enabled hsa_amd_queue_set_priority hsa_amd_vmem_handle_release
    hsa_executable_freeze hsa_memory_deregister hsa_memory_register hsa_shut_down
}

// Images, graphics, other processes and paged memory.
answer! { Status::ERROR =>
    hsa_amd_image_create hsa_amd_interop_map_buffer hsa_amd_interop_unmap_buffer
    hsa_amd_ipc_memory_attach hsa_amd_ipc_memory_create hsa_amd_ipc_memory_detach
    hsa_amd_svm_attributes_get hsa_amd_svm_attributes_set hsa_amd_svm_prefetch_async
    hsa_amd_vmem_export_shareable_handle hsa_amd_vmem_get_access
    hsa_amd_vmem_import_shareable_handle hsa_executable_agent_global_variable_define
    hsa_ext_image_create hsa_ext_image_create_with_layout hsa_ext_image_data_get_info
    hsa_ext_image_destroy hsa_ext_image_export hsa_ext_image_import hsa_ext_sampler_create
    hsa_ext_sampler_destroy
}
