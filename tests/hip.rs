//! The drop-in HIP library, as programs meet it under `evenbeat run`. They are in `tests/hip/`.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use evenbeat_core::codec;
use evenbeat_core::device::{DeviceAddr, DeviceInfo, Extent};
use evenbeat_core::limits::MESSAGE_BYTES;
use evenbeat_core::program::{Notice, Request, Session, VERSION};
use evenbeat_hsa_sim::Rocm;
use evenbeat_ipc::{Attachment, Listener, SESSION_VARIABLE};

#[path = "hip/code.rs"]
mod code;
#[path = "hip/elsewhere.rs"]
mod elsewhere;
#[path = "../guest/hip/exports.rs"]
mod exports;
#[path = "hip/monitoring.rs"]
mod monitoring;
#[path = "hip/printing.rs"]
mod printing;
#[path = "support/ran.rs"]
mod ran;

use self::ran::Ran;

const HIPCC: &str = "hipcc --offload-arch=gfx90a -std=c++17 -O1 -w -pthread";
/// Debian's, of ROCm 5.2.
const REAL_LIBRARY: &str = "libamdhip64.so.5";

static CALLS: LazyLock<PathBuf> = LazyLock::new(|| build(HIPCC, "calls.hip", "calls"));
static LOADER: LazyLock<PathBuf> = LazyLock::new(|| build("cc -ldl", "loader.c", "loader"));
static PLUGIN: LazyLock<PathBuf> = LazyLock::new(|| {
    let rpath =
        format!("--disable-new-dtags,-rpath,{}", real_library().parent().unwrap().display());
    build(&format!("{HIPCC} -shared -fPIC -Wl,{rpath}"), "plugin.hip", "plugin.so")
});

/// A test for each case of `calls.hip` that needs nothing more, and one that none is left out.
macro_rules! cases {
    ($($case:ident)*) => {
        $(#[test]
        fn $case() {
            case(stringify!($case), &mut in_session(&*CALLS));
        })*

        #[test]
        fn every_case_is_run() {
            let this = include_str!("hip.rs");
            for file in fs::read_dir(sources()).unwrap() {
                let source = fs::read_to_string(file.unwrap().path()).unwrap();
                let heads = source.lines().filter(|line| line.ends_with(") {"));
                for name in heads.filter_map(|line| line.split_once("CASE(")?.1.split(')').next()) {
                    let listed = [$(stringify!($case)),*].contains(&name);
                    assert!(listed || this.contains(&format!("\"{name}\"")), "{name} is never run");
                }
            }
        }
    };
}

cases! {
    devices launches launch_errors_are_kept grid_times_block_does_not_wrap variables occupancy
    allocation copies strided_copies_move_their_bytes fills pinned_memory_is_read_in_stream_order
    managed_memory host_and_gpu_write_neighbours kernels_reach_pinned_memory
    stream_ordered_allocation stream_handles the_null_stream_takes_turns events
    a_wait_returns_when_work_is_done a_device_sync_covers_every_stream
    a_destroyed_stream_finishes_its_work threads_do_not_share_buffers
    a_long_copy_outlasts_the_staging_rings a_held_stream_starves_no_other streams_wait_for_values
    a_full_arena_takes_memory_back advice_is_read_back
    a_program_that_keeps_to_its_access_gets_its_results unmapped_handles_that_share_their_pages_take_no_more_memory
    virtual_memory_keeps_its_bytes stacks_and_heaps_grow_as_far_as_they_can
    reserved_addresses_take_memory_only_where_it_is_mapped cooperative_launch a_forked_child_attaches_anew
    per_thread_calls_have_their_own_default another_stream_gets_a_freed_block_only_after_the_free
    a_copy_within_the_gpu_waits_only_if_asked_to a_strided_pageable_source_is_consumed_at_once
    a_thread_ends_after_its_own_stream on_rocm_5_a_blocking_stream_is_busy_while_the_null_stream_is
    the_end_of_pinned_memory_is_its_own a_query_sends_the_hosts_writes_to_a_running_kernel
    pinned_memory_is_reached_through_memory_by_its_device_pointer
    only_memory_that_kernels_reach_costs_the_gpu
    a_launch_leaves_no_address_of_pinned_memory_on_the_stack
    a_launch_does_not_wait_for_a_download_into_its_pinned_memory
    a_variable_is_copied_by_the_address_that_a_kernel_gave an_exported_event_orders_host_memory_too
    host_and_kernel_take_turns_without_a_call a_flag_arrives_after_the_data_in_another_buffer
    no_write_is_lost_between_the_other_sides a_graph_runs_its_nodes_in_the_order_of_its_edges
    a_graph_copies_pageable_memory_in_its_own_order a_capture_refuses_what_cannot_be_a_node
    a_captured_kernel_is_changed_through_its_own_parameters
    graph_memory_and_user_objects_outlive_their_graph branches_poll_for_each_other_past_a_host_function
    branches_poll_for_each_other_with_no_room_to_cache_them
    arguments_arrive_as_they_were_given the_end_of_a_range_is_its_own_though_another_starts_there
    a_pointer_reaches_a_kernel_through_memory many_small_buffers_come_and_go
    system_calls_use_memory_that_kernels_have registered_memory_may_be_freed_without_a_word
    registered_memory_may_be_shared_with_another_mapping the_host_sees_no_flag_before_its_data
    a_kernel_sees_no_flag_before_its_data counters_that_never_rest_keep_their_order
    a_kernel_that_fills_the_gpu_hears_from_the_host another_process_may_write_memory_that_kernels_have
    copies_and_waits_pass_a_grid_that_fills_the_gpu copies_pass_a_grid_that_fills_the_gpu_twice_over
    a_large_copy_passes_a_grid_that_fills_the_gpu another_process_sees_no_flag_before_its_data
    each_launch_has_what_another_process_has_just_written_to_much_memory
    a_launch_is_not_held_by_a_download_that_it_does_not_follow
    a_buffer_that_is_written_during_launches_arrives_whole
    the_programs_own_faults_stay_its_own random_writes_match_plain_shared_memory
    a_thread_that_naps_and_blocks_signals_sees_no_flag_before_its_data
}

#[test]
fn only_kernels_that_run_on_are_preempted_to_keep_the_order_and_the_ledger_says_so() {
    for (name, is_preempted) in [
        ("a_kernel_sees_no_flag_in_the_midst_of_a_large_change", true),
        ("a_kernel_that_never_rests_from_many_lines_keeps_its_order", true),
        ("a_host_function_makes_a_large_change_between_kernels", false),
        ("a_large_change_does_not_hold_up_an_earlier_launch", false),
    ] {
        let ran = Ran::of(in_session(&*CALLS).arg(name)).succeeded();
        assert_eq!(ran.err.contains(" preemption"), is_preempted, "{name}: {}", ran.err);
    }
}

#[test]
fn copies_keep_their_bytes_in_large_records_and_in_records_in_step() {
    for (name, down) in
        [("large", "'20ms'\nrecord = '1 MiB'"), ("step", "'4ms'\nrecord = '48 KiB'")]
    {
        let file = scratch().join(format!("{name}.toml"));
        let commands = "interval = '4ms'\nrecord = '8 KiB'\nlaunches = 32";
        let up = "interval = '20ms'\nrecord = '1 MiB'";
        let lanes = format!("[commands]\n{commands}\n[up]\n{up}\n[down]\ninterval = {down}");
        fs::write(&file, format!("connections = 3\n{lanes}")).unwrap();
        let cases = "copies strided_copies_move_their_bytes threads_do_not_share_buffers \
                     a_long_copy_outlasts_the_staging_rings a_forked_child_attaches_anew";
        let mut each = in_session_with(&["--schedule", file.to_str().unwrap()], "sh");
        each.args(["-c", &format!(r#"for it in {cases}; do "$0" $it || exit; done"#)]);
        Ran::of(each.arg(&*CALLS)).succeeded();
    }
}

#[test]
fn processes_that_poll_and_share_host_memory_get_on_together_without_padding_on_the_bus() {
    let cases = "a_launch_is_not_held_by_a_download_that_it_does_not_follow variables events \
                 host_and_kernel_take_turns_without_a_call a_kernel_sees_no_flag_before_its_data \
                 the_host_sees_no_flag_before_its_data pinned_memory_is_read_in_stream_order copies";
    let mut each = in_session_with(&["--mode", "wire"], "sh");
    each.args(["-c", &format!(r#"echo {cases} | xargs -n 1 -P 3 "$0""#)]);
    Ran::of(each.arg(&*CALLS)).succeeded();
}

#[test]
fn rounds_of_launches_copies_and_waits_allocate_nothing_in_the_program() {
    Ran::of(&mut in_session(build(HIPCC, "steady.hip", "steady"))).succeeded();
}

#[test]
fn the_rest_of_a_programs_code_loads_before_its_first_kernel_runs() {
    let with_first = format!("{HIPCC} tests/hip/first_file.hip");
    Ran::of(&mut in_session(build(&with_first, "second_file.hip", "two-files"))).succeeded();
}

#[test]
fn work_crosses_between_two_gpus() {
    case("two_gpus", &mut in_session_with(&["--gpus", "2"], &*CALLS));
}

#[test]
fn host_memory_has_one_address_on_two_gpus() {
    case(
        "every_gpu_has_host_memory_at_one_address",
        &mut in_session_with(&["--gpus", "2"], &*CALLS),
    );
}

#[test]
fn a_pointer_is_changed_only_where_that_is_certain_to_be_right() {
    let ran = case("registered_memory_that_the_gpu_cannot_follow", &mut in_session(&*CALLS));
    assert!(
        ran.err.contains("0x510000001000, where one range of registered memory ends"),
        "{ran:#?}"
    );
}

#[test]
fn a_fault_in_host_memory_names_the_buffer() {
    let ran = Ran::of(in_session(&*CALLS).arg("a_pointer_that_was_never_seen_faults"));
    let addr = ran.out.lines().find_map(|line| line.strip_prefix("at ")).unwrap();
    let named = format!("the kernel used the pinned buffer of 4936 bytes at {addr},");
    assert!(ran.out.ends_with(": 700\n") && ran.err.contains(&named), "{ran:#?}");
}

#[test]
fn writes_that_a_hidden_process_might_see_in_part_fail_by_name() {
    let ran = Ran::of(in_session(&*CALLS).arg("a_sharer_that_cannot_be_found_is_an_error"));
    assert!(ran.out.ends_with(": 719\n") && !ran.out.contains("WRONG"), "{ran:#?}");
    assert!(ran.err.contains("a process that /proc does not show"), "{ran:#?}");
}

#[test]
fn read_only_memory_needs_no_second_copy() {
    case(
        "most_of_the_gpu_may_be_read_only",
        &mut in_session_with(&["--arena=64MiB", "--mode=wire"], &*CALLS),
    );
}

#[test]
fn a_kernel_that_exceeds_its_access_faults_and_a_write_that_a_scan_finds_is_named() {
    let name = "a_kernel_that_exceeds_its_access_faults";
    let found = [
        "read-only",
        "read-only,plain,event",
        "read-only,graph",
        "closed",
        "never",
        "never,plain",
        "unmapped",
        "unmapped,plain",
    ];
    let faults = ["never,alone,reads", "closed,alone,reads", "unmapped,alone"];
    let mut each = in_session("sh");
    each.args(["-c", &format!(r#"for it; do ACCESS=$it "$0" {name} || exit; done"#)]);
    let ran = Ran::of(each.arg(&*CALLS).args(found).args(faults)).succeeded();
    let addrs = ran.out.lines().filter_map(|line| line.strip_prefix("at "));
    let named =
        ran.err.lines().filter_map(|line| line.split_once("16 KiB after ")?.1.split(',').next());
    assert_eq!(Vec::from_iter(named), Vec::from_iter(addrs.take(found.len())), "{ran:#?}");
    assert_eq!(ran.err.matches("has made read-only").count(), 3, "{ran:#?}");
}

#[test]
fn an_update_by_both_sides_is_summed_or_named() {
    for name in ["both_sides_add_before_the_wait", "both_sides_add_during_the_wait"] {
        let ran = Ran::of(in_session(&*CALLS).arg(name));
        assert!(ran.out.ends_with(": 1\n"), "{ran:#?}");
        assert!(ran.success || ran.err.contains("an update would be lost"), "{ran:#?}");
    }
}

#[test]
fn hip_visible_devices_chooses_among_the_sessions_gpus() {
    let mut command = in_session_with(&["--gpus", "2"], "env");
    command.args(["HIP_VISIBLE_DEVICES=1", "CUDA_VISIBLE_DEVICES=0,1"]).arg(&*CALLS);
    let ran =
        Ran::of(command.args(["launches", "events", "stream_ordered_allocation"])).succeeded();
    assert!(ran.out.contains("== events"));
    let mut command = in_session_with(&["--gpus", "2"], "env");
    let ran =
        Ran::of(command.arg("CUDA_VISIBLE_DEVICES=1").arg(&*CALLS).arg("devices")).succeeded();
    assert!(ran.out.contains("count: 1\n"), "{ran:#?}");
}

#[test]
fn a_variable_that_chose_the_own_servers_cards_hides_none_of_them() {
    let mut command = in_session_with(&["--gpus", "2"], &*CALLS);
    case("two_gpus", command.env("HIP_VISIBLE_DEVICES", "3,2").env("ROCR_VISIBLE_DEVICES", "7"));
}

#[test]
fn modules_load_from_a_compressed_bundle() {
    let clang =
        "clang++-19 -x hip -O2 --cuda-device-only -nogpulib -nogpuinc --offload-arch=gfx90a";
    let flags = "--offload-arch=gfx942 --offload-compress -fno-offload-uniform-block";
    let module = build(&format!("{clang} {flags}"), "module.hip", "module");
    let whole = build(clang, "module.hip", "whole-blocks");
    assert!(fs::read(&module).unwrap().starts_with(b"CCOB"));
    case("modules", in_session(&*CALLS).env("MODULE", module).env("WHOLE_BLOCKS", whole));
}

#[test]
fn arrays_and_textures_work_on_every_gpu_that_has_texture_units() {
    let clang = "clang++-19 -x hip -std=c++17 -O1 -w -lamdhip64 --rocm-path=/usr";
    let bitcode = Rocm::six("gfx90a").bitcode();
    let flags = format!(
        "--rocm-device-lib-path={} --offload-arch=gfx90a,gfx1100,gfx1201",
        bitcode.display()
    );
    let program = build(&format!("{clang} {flags}"), "textures.hip", "textures");
    for arch in ["gfx90a", "gfx1100", "gfx1201", "gfx942"] {
        let ran = Ran::of(&mut in_session_with(&["--sim-arch", arch], &program)).succeeded();
        let refusal = format!("an array or a texture on {arch} is not supported");
        assert_eq!(ran.err.contains(&refusal), arch == "gfx942", "{ran:#?}");
        assert!(!ran.err.contains("late load"), "{ran:#?}");
    }
}

#[test]
fn a_fault_is_never_lost() {
    let ran = Ran::of(in_session(&*CALLS).arg("a_fault_is_never_lost"));
    assert_eq!(ran.out.matches(": 700\n").count(), 5, "{ran:#?}");
    assert!(ran.err.matches("GPU fault").count() == 1 && ran.err.contains("scale_add"), "{ran:#?}");
}

#[test]
fn exit_waits_for_work() {
    let ran = case("exit_waits_for_work", &mut in_session(&*CALLS));
    assert!(ran.out.ends_with("the last work ran\n"), "{ran:#?}");
}

#[test]
fn a_killed_client_ends_the_programs_wait() {
    // The shell stands between, so that the program is not killed along with its parent.
    let home = tempfile::tempdir_in(scratch()).unwrap();
    let mut command = in_session("sh");
    command.args(["-c", r#""$0" "$1" & wait"#]).arg(&*CALLS).arg("a_dead_client_ends_a_wait");
    command.env("XDG_RUNTIME_DIR", home.path()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut client = command.spawn().unwrap();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line == "waiting"));
    client.kill().unwrap();
    client.wait().unwrap();
    assert_eq!(lines.collect::<Vec<_>>(), ["hipDeviceSynchronize(): 999"]);
}

#[test]
fn each_name_of_the_library_speaks_its_own_version() {
    let wheel = scratch().join("wheel.libs/libamdhip64-0a1b2c3d.so.7");
    fs::create_dir_all(wheel.parent().unwrap()).unwrap();
    fs::write(&wheel, "a wheel's own runtime, which must not be opened").unwrap();
    let five = "ROCm 5, device memory 1, own memory 1, last error 0, copied 77, 792 bytes";
    let six = "ROCm 6, device memory 2, own memory 0, last error 0, copied 77, 1472 bytes";
    let seven = "ROCm 7, device memory 2, own memory 0, last error 101, copied 77, 1472 bytes";
    let names = [
        (PathBuf::from("libamdhip64.so.5"), five),
        (real_library(), five),
        ("libamdhip64.so.6".into(), six),
        ("/opt/rocm/lib/libamdhip64.so".into(), six),
        ("libamdhip64.so.7".into(), seven),
        (wheel, seven),
    ];
    let mut command = in_session("sh");
    command.args(["-c", r#"for name; do "$0" describe "$name"; done"#]).arg(&*LOADER);
    let ran = Ran::of(command.args(names.iter().map(|(name, _)| name))).succeeded();
    assert_eq!(ran.out, names.map(|(_, line)| format!("{line}: gfx90a 64 1\n")).concat());
}

#[test]
fn rocm_7s_attributes_are_answered_and_the_bus_is_the_same_in_every_call() {
    let mut command = in_session_with(&["--gpus", "3", "--sim-arch", "gfx942"], "env");
    command.args(["ROCR_VISIBLE_DEVICES=2,0,1", "HIP_VISIBLE_DEVICES=2"]);
    command.arg(&*LOADER).args(["attributes", "libamdhip64.so.7"]);
    let wanted = "92: -1, 99: 0, 10018: 1, 10019: 512, 10020: 29857, 10021: 0, 10022: 0, \
                  last error 0, bus 1 1 0000:01:00.0, device 0\n";
    assert_eq!(Ran::of(&mut command).succeeded().out, wanted);
}

#[test]
fn a_library_with_an_rpath_uses_the_gpu_as_it_is_loaded_and_unloaded() {
    let ran = Ran::of(in_session(&*LOADER).arg("reopen").arg(&*PLUGIN)).succeeded();
    assert_eq!(ran.out, "loaded 3\nsquared 9\nunloaded 4\n".repeat(2));
    assert!(
        ran.err.lines().all(|line| line.starts_with("evenbeat: ")),
        "the loader spoke: {ran:#?}"
    );
}

#[test]
fn a_kernel_outlives_another_library_that_defines_it() {
    let copy = scratch().join("plugin-copy.so");
    fs::copy(&*PLUGIN, &copy).unwrap();
    let ran = Ran::of(in_session(&*LOADER).arg("outlive").arg(&*PLUGIN).arg(copy)).succeeded();
    assert_eq!(ran.out, "loaded 3\nloaded 3\nunloaded 4\nsquared 25\nunloaded 4\n");
}

#[test]
fn a_programs_code_is_sent_before_its_first_call() {
    // This test is the client. Listing the cases makes no call, but registering a `__managed__`
    // variable allocates, and the client hangs up on that.
    let name = format!("evenbeat-test-{}", std::process::id());
    let listener = Arc::new(Listener::bind(&name).unwrap());
    let accepting = listener.clone();
    let client = std::thread::spawn(move || {
        let mut rings = Attachment::offer(accepting.accept().unwrap(), MESSAGE_BYTES).unwrap();
        let arena = Extent { addr: DeviceAddr(1 << 45), len: 1 << 20 };
        let gpu = DeviceInfo { arch: "gfx90a".into(), arena, ..DeviceInfo::default() };
        let session = Session {
            process: Default::default(),
            gpus: vec![gpu],
            peer_copy_bytes: 1,
            spin_budget: Default::default(),
            preloads: false,
        };
        let greeting = codec::encode(&Notice::Attached(VERSION, session));
        rings.producer.reserve(greeting.len(), None).unwrap().unwrap().copy_from(&greeting[..]);
        rings.producer.commit(greeting.len());
        let mut sent = Vec::new();
        while !matches!(sent.last(), Some(Request::Load(..) | Request::Allocate(..)))
            && let Ok(Some(bytes)) = rings.consumer.peek(None)
        {
            sent.push(codec::decode(&bytes.to_vec()).unwrap());
            rings.consumer.pop();
        }
        sent
    });
    let mut command = in_session("env");
    command.arg(format!("{SESSION_VARIABLE}={name}")).arg(&*CALLS).arg("--list");
    Ran::of(&mut command).succeeded();
    listener.close();
    let sent = client.join().unwrap();
    let [Request::Identify(_), Request::Code(_, code), .., Request::Load(..)] = &sent[..] else {
        panic!("{sent:?}")
    };
    assert!(code.starts_with(b"\x7fELF"));
}

#[test]
fn with_no_session_there_is_no_device() {
    let mut command = in_session("env");
    let ran = Ran::of(command.args(["-u", "EVENBEAT_SESSION"]).arg(&*LOADER).args([
        "call",
        REAL_LIBRARY,
        "hipDeviceSynchronize",
    ]));
    assert_eq!(ran.out, "hipDeviceSynchronize 100\n");
    assert_eq!(ran.err.matches("there is no session").count(), 1, "{ran:#?}");
}

#[test]
fn the_users_loader_settings_are_kept_and_the_files_are_private_and_removed() {
    let script = r#"echo "$LD_LIBRARY_PATH ${LD_AUDIT#*:}"; dirname "$EVENBEAT_HIP_LIBRARY"
                    stat -c %a "$(dirname "$EVENBEAT_HIP_LIBRARY")""#;
    let mut command = in_session("sh");
    command.args(["-c", script]).env("LD_LIBRARY_PATH", "/mine").env("LD_AUDIT", "/my/audit.so");
    let ran = Ran::of(&mut command).succeeded();
    let [settings, files, mode] = ran.out.lines().collect::<Vec<_>>()[..] else {
        panic!("{ran:#?}")
    };
    assert_eq!([settings, mode], ["/mine /my/audit.so", "700"]);
    assert!(!Path::new(files).exists());
}

#[test]
fn every_symbol_of_the_real_library_is_exported_under_its_version() {
    let ours = symbols(&Path::new(env!("OUT_DIR")).join("libamdhip64.so"));
    let listed = exports::all().into_iter().map(|it| format!("{}@@{}", it.name, it.version));
    assert_eq!(ours, listed.collect());
    let real = symbols(&real_library());
    assert!(real.len() > 400);
    assert_eq!(real.difference(&ours).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_refused_call_fails_and_names_itself_once() {
    let refused =
        exports::all().into_iter().filter(|it| it.refusal == Some(exports::NOT_SUPPORTED));
    let names: Vec<_> = refused.map(|export| export.name).collect();
    let ran = Ran::of(in_session(&*LOADER).args(["call", REAL_LIBRARY]).args(&names)).succeeded();
    for name in names {
        assert!(ran.out.contains(&format!("{name} 801\n")), "{name}");
        assert_eq!(ran.err.matches(&format!(": {name} is not supported\n")).count(), 1, "{name}");
    }
}

#[test]
fn the_docs_list_exactly_the_supported_calls() {
    let docs = include_str!("../docs/hip.md");
    let table = docs.split("\n## ").find(|part| part.starts_with("Supported calls")).unwrap();
    let rows = table.lines().filter(|line| line.starts_with('|'));
    let listed: BTreeSet<_> = rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect();
    let supported = exports::all().into_iter().filter(|export| export.refusal.is_none());
    let public = |name: &&str| name.starts_with("hip") && !name.ends_with("_spt");
    let supported: BTreeSet<_> = supported.map(|export| export.name).filter(public).collect();
    assert_eq!(listed.symmetric_difference(&supported).collect::<Vec<_>>(), [&""; 0]);
}

fn case(name: &str, calls: &mut Command) -> Ran {
    Ran::of(calls.arg(name)).succeeded()
}

fn in_session(program: impl AsRef<Path>) -> Command {
    in_session_with(&[], program)
}

fn in_session_with(options: &[&str], program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evenbeat"));
    command
        .args(["run", "--backend", "sim", "--store=off"])
        .args(options)
        .arg("--")
        .arg(program.as_ref());
    command
}

fn build(compiler: &str, source: &str, output: &str) -> PathBuf {
    let mut words = compiler.split_whitespace();
    let output = scratch().join(output);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).arg(sources().join(source)).arg("-o").arg(&output);
    Ran::of(&mut command).succeeded();
    output
}

/// The symbols that a library exports, each with its version.
fn symbols(file: &Path) -> BTreeSet<String> {
    let listing =
        Ran::of(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(file)).succeeded().out;
    listing.split_whitespace().filter(|word| word.contains('@')).map(Into::into).collect()
}

fn real_library() -> PathBuf {
    let found = Ran::of(Command::new("cc").arg(format!("-print-file-name={REAL_LIBRARY}"))).out;
    fs::canonicalize(found.trim()).expect("these tests need Debian's libamdhip64-dev")
}

fn sources() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/hip")
}

fn scratch() -> PathBuf {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip");
    fs::create_dir_all(&scratch).unwrap();
    scratch
}
