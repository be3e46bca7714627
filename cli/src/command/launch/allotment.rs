//! The GPUs that a scheduler has given a server.
//!
//! A driver applies the variables itself, so it numbers only those GPUs. What is left is to count them, and
//! to refuse where a scheduler has given none and hidden none.

use anyhow::{Result, bail, ensure};

use crate::command::backend::Backend;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
/// A container's runtime has applied this one.
const CONTAINER: &str = "NVIDIA_VISIBLE_DEVICES";

/// The number of GPUs, and the variable that says so.
pub struct Allotment(Option<(usize, &'static str)>);

impl Allotment {
    pub fn read(backend: Backend, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let names: &[_] = match backend {
            Backend::Cuda => &[CUDA, CONTAINER],
            Backend::Hip => &[HIP, CUDA, ROCR],
            Backend::Sim => &[HIP, CUDA, ROCR, CONTAINER],
        };
        let count = |&name: &&'static str| {
            let list = variable(name)?;
            let is_gpu = |it: &&str| {
                it.parse::<u32>().is_ok() || it.starts_with("GPU-") || it.starts_with("MIG-")
            };
            let count = list.split(',').map(str::trim).take_while(is_gpu).count();
            // A container's may be `all`, or leave the choice to a device plugin. The simulator needs none.
            (count > 0 || name != CONTAINER && backend != Backend::Sim).then_some((count, name))
        };
        let of_step = variable("SLURM_STEP_NUM_TASKS").map(|_| variable("SLURM_GPUS_ON_NODE"));
        let by_slurm = of_step.clone().flatten().and_then(|count| count.parse().ok());
        let given =
            names.iter().filter_map(count).chain(by_slurm.zip(Some("SLURM_GPUS_ON_NODE"))).min();
        // An image's own variable gives a job nothing.
        let is_given = given.is_some_and(|(_, name)| name != CONTAINER);
        if of_step.is_some() && !is_given && by_slurm.is_none() && backend != Backend::Sim {
            bail!("Slurm has given this job no GPU; ask for one, as with --gres=gpu:1");
        }
        Ok(Self(given))
    }

    pub fn count(&self) -> Option<usize> {
        self.0.map(|(count, _)| count)
    }

    pub fn check(&self, wanted: usize) -> Result<()> {
        let Some((given, name)) = self.0 else { return Ok(()) };
        ensure!(wanted <= given, "it needs {wanted} of the GPUs, and was given {given} by {name}");
        Ok(())
    }
}

/// Slurm gives one list in all the vendors' variables. HIP would apply it twice, so these must go.
pub fn repeated(backend: Backend) -> Vec<&'static str> {
    let list =
        std::env::var_os(ROCR).filter(|_| std::env::var_os("SLURM_STEP_NUM_TASKS").is_some());
    let is_repeat =
        |name: &&str| backend == Backend::Hip && list.is_some() && std::env::var_os(name) == list;
    [CUDA, "GPU_DEVICE_ORDINAL"].into_iter().filter(is_repeat).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(backend: Backend, variables: &str) -> Result<Option<usize>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        let variable = |name: &str| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        Allotment::read(backend, variable).map(|it| it.count())
    }

    #[test]
    fn the_count_is_the_least_that_the_back_ends_variables_give() {
        for (backend, variables, count) in [
            (Backend::Cuda, "", None),
            (Backend::Cuda, "CUDA_VISIBLE_DEVICES=2,3 ROCR_VISIBLE_DEVICES=2", Some(2)),
            (Backend::Hip, "CUDA_VISIBLE_DEVICES=2,3 ROCR_VISIBLE_DEVICES=2", Some(1)),
            (Backend::Cuda, "CUDA_VISIBLE_DEVICES=NoDevFiles", Some(0)),
            (Backend::Cuda, "CUDA_VISIBLE_DEVICES=0,-1,1", Some(1)),
            (Backend::Cuda, "NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b", Some(2)),
            (Backend::Cuda, "NVIDIA_VISIBLE_DEVICES=all", None),
            (Backend::Cuda, "SLURM_STEP_NUM_TASKS=1 SLURM_GPUS_ON_NODE=3", Some(3)),
            (Backend::Sim, "SLURM_STEP_NUM_TASKS=1 CUDA_VISIBLE_DEVICES=", None),
        ] {
            assert_eq!(read(backend, variables).unwrap(), count, "{variables}");
        }
    }

    #[test]
    fn a_job_that_was_given_no_gpu_takes_none() {
        let error = read(Backend::Cuda, "SLURM_STEP_NUM_TASKS=1").unwrap_err();
        assert!(error.to_string().contains("--gres"));
    }
}
