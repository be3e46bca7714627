//! The Rust API, holding its own session with a separate server.

use evenbeat::{ErrorKind, Grid, Mode, Options, SecretKey, Session};

use crate::harness::Server;

const PROBE: &[u8] = include_bytes!("../../backend-common/conformance/code/probe.gfx90a.hsaco");

#[test]
fn streams_events_buffers_and_errors() {
    let server = Server::start(&["--arena", "16MiB"]);
    let key = SecretKey::load(&server.folder.path().join("client")).unwrap();
    let connect = |key| {
        Session::connect(&server.address, key, server.public.parse().unwrap(), Options::default())
    };
    let stranger = SecretKey::generate();
    assert_eq!(connect(&stranger).err().unwrap().kind(), ErrorKind::WrongKey);

    let session = connect(&key).unwrap();
    let gpu = session.gpu();
    let module = gpu
        .load(if gpu.arch() == "gfx90a" {
            PROBE
        } else {
            include_bytes!("../../backend-common/conformance/code/probe.ptx")
        })
        .unwrap();
    let places = module.kernel("probe_places").unwrap();
    let [first, second] = [(); 2].map(|()| gpu.stream().unwrap());
    let words = first.zeros::<u64>(6).unwrap();
    let copy = second.upload(&[9_u64; 6]).unwrap();
    first.launch(&places, Grid::new(2, 2), &[&1_u8, &words, &0_u16, &0_u32]).unwrap();
    second.follow(&first.record().unwrap()).unwrap();
    second.copy(&words, &copy).unwrap();
    assert_eq!(second.download(&copy).unwrap(), [1, 2, 3, 4, 0, 0]);
    assert!(second.download(&second.zeros::<u8>(0).unwrap()).unwrap().is_empty());

    for (error, words) in [
        (module.kernel("absent").err(), "no `absent`"),
        (gpu.load(b"not code").err(), ""),
        (first.launch(&places, Grid::new(1, 1), &[&words]).err(), "takes 4 arguments, not 1"),
        (
            first.launch(&places, Grid::new(1, 1), &[&1_u32, &words, &0_u16, &0_u32]).err(),
            "argument 1",
        ),
        (
            first.launch(&places, Grid::new(1, 2000), &[&1_u8, &words, &0_u16, &0_u32]).err(),
            "the block",
        ),
        (first.write(&words, &[1]).err(), "a copy of 1 values with a buffer of 6"),
    ] {
        let error = error.unwrap();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
    for len in [17 << 20, usize::MAX] {
        assert_eq!(first.zeros::<u16>(len).err().unwrap().kind(), ErrorKind::OutOfMemory);
    }

    first.launch(&places, Grid::new(1, 1), &[&0_u8, &16_u64, &0_u16, &0_u32]).unwrap();
    assert_eq!(first.wait().unwrap_err().kind(), ErrorKind::Gpu);
    assert_eq!(second.download(&copy).unwrap_err().kind(), ErrorKind::Gpu);
    session.close().unwrap();
}

#[test]
fn a_rate_takes_the_place_of_a_schedule_and_wrong_options_are_invalid() {
    let server = Server::start(&[]);
    let key = SecretKey::load(&server.folder.path().join("client")).unwrap();
    let trace = tempfile::NamedTempFile::new().unwrap();
    let (_relay, address) = server.relay(&["--trace", trace.path().to_str().unwrap()]);
    let connect =
        |options| Session::connect(&address, &key, server.public.parse().unwrap(), options);
    for (error, words) in [
        (Options::default().rate("10 MB/s").err(), "80 Mb/s"),
        (connect(Options::default().leak_bits(65)).err(), "at most 64 bits"),
        (connect(Options::default().leak_bits(1).mode(Mode::Baseline)).err(), "no padding"),
    ] {
        let error = error.unwrap();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
    let options = Options::default().schedule("wan").unwrap().rate("100k").unwrap();
    connect(options.duration(std::time::Duration::from_secs(1))).unwrap().close().unwrap();
    // That is ten datagrams each way, where `wan` would send ten thousand.
    let rows = std::fs::read_to_string(trace).unwrap().lines().count();
    assert!((20..200).contains(&rows), "{rows}");
}
