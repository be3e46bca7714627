//! The simulator's speed on a matrix product. An element of throughput is one lane-instruction:
//! every lane is on throughout, so each instruction of a wave counts 64 times.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::process::Command;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use evenbeat_backend_sim::{Arch, Dispatch, Machine};
use evenbeat_codeobj::CodeObject;
use rustix::time::{ClockId, clock_gettime};

const SIZE: usize = 128;
/// Addresses in one mapping.
const CODE: u64 = 1 << 20;
const ARGUMENTS: u64 = 2 << 20;
const MATRICES: [u64; 3] = [3 << 20, 4 << 20, 5 << 20];

fn compile() -> Vec<u8> {
    let flags = "-xhip --offload-arch=gfx90a --cuda-device-only --no-gpu-bundle-output -nogpulib \
                 -nogpuinc -O3 -o - benches/matrix.hip";
    let built = Command::new("clang++-19").args(flags.split(' ')).output();
    let built = built.expect("this benchmark needs clang-19 and lld-19");
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    built.stdout
}

fn matrix(element: impl Fn(usize, usize) -> usize) -> Vec<u8> {
    (0..SIZE * SIZE).flat_map(|i| (element(i / SIZE, i % SIZE) as f32).to_le_bytes()).collect()
}

/// Unlike the wall clock, it leaves out what other processes take.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

fn product(criterion: &mut Criterion) {
    let left = |row, column| (row + 2 * column) % 7;
    let right = |row, column| (row * column) % 5;
    let expected = matrix(|row, column| (0..SIZE).map(|k| left(row, k) * right(k, column)).sum());
    let file = compile();
    let object = CodeObject::parse(&file).unwrap();
    let mut group = criterion.benchmark_group("matrix product");
    for kernel in &object.kernels {
        let mut machine = Machine::new(Arch::Gfx90a);
        machine.memory.map(CODE, 8 << 20).unwrap();
        machine.load(&object, CODE).unwrap();
        let [a, b, out] = MATRICES;
        let arguments = [a, b, out, SIZE as u64].map(u64::to_le_bytes).concat();
        for (addr, bytes) in [(a, matrix(left)), (b, matrix(right)), (ARGUMENTS, arguments)] {
            machine.memory.write(addr, &bytes).unwrap();
        }
        let dispatch = Dispatch {
            descriptor: CODE + kernel.descriptor_addr,
            kernarg: ARGUMENTS,
            grid: [SIZE as u32, SIZE as u32, 1],
            block: [16, 16, 1],
            shared_bytes: kernel.info.shared_bytes,
            ..Dispatch::default()
        };
        let multiply = |machine: &mut Machine| {
            let mut run = machine.start(&dispatch).unwrap();
            assert!(machine.run(&mut run, u64::MAX, Duration::ZERO).unwrap());
            run.instructions()
        };
        group.throughput(Throughput::Elements(64 * multiply(&mut machine)));
        let mut got = vec![0; expected.len()];
        machine.memory.read(out, &mut got).unwrap();
        assert!(got == expected, "the product is wrong");
        group.bench_function(&kernel.info.name, |bencher| {
            bencher.iter_custom(|times| {
                let start = cpu_time();
                (0..times).for_each(|_| _ = multiply(&mut machine));
                cpu_time() - start
            });
        });
    }
}

criterion_group!(name = benches; config = Criterion::default().sample_size(20); targets = product);
criterion_main!(benches);
