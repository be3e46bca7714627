//! The PTX of the [kernels](ARRAY_KERNELS) that copy between linear memory and an array. The driver's own
//! copies would be DMAs that the schedule does not have.

use evenbeat_core::device::{ARRAY_KERNELS, Geometry};

const PARAMS: [&str; 10] =
    ["surface", "start", "row", "layer", "x0", "y0", "z0", "width", "height", "depth"];

/// For arrays of one geometry, whose elements have 1, 2, 4, 8 or 16 bytes.
pub fn source(geometry: Geometry, bytes: u64) -> String {
    let (shape, at) = match geometry {
        Geometry::Row => ("1d", "{x}"),
        Geometry::Plane => ("2d", "{x, y}"),
        Geometry::Volume => ("3d", "{x, y, z, z}"),
        Geometry::LayeredRow => ("a1d", "{z, x}"),
        Geometry::LayeredPlane => ("a2d", "{z, x, y, y}"),
    };
    let (kind, value) = match bytes {
        1 => ("b8", "{half}"),
        2 => ("b16", "{half}"),
        4 => ("b32", "{word0}"),
        8 => ("v2.b32", "{word0, word1}"),
        _ => ("v4.b32", "{word0, word1, word2, word3}"),
    };
    let into = format!(
        "ld.global.{kind} {value}, [start]; sust.b.{shape}.{kind}.trap [surface, {at}], {value};"
    );
    let out_of = format!(
        "suld.b.{shape}.{kind}.trap {value}, [surface, {at}]; st.global.{kind} [start], {value};"
    );
    let kernels = [into, out_of].into_iter().zip(ARRAY_KERNELS);
    let kernels: String = kernels.map(|(copy, name)| kernel(name, bytes, &copy)).collect();
    format!(".version 7.0\n.target sm_50\n.address_size 64\n{kernels}")
}

fn kernel(name: &str, bytes: u64, copy: &str) -> String {
    let params = PARAMS.map(|it| format!(".param .u64 given_{it}")).join(", ");
    let loads =
        PARAMS.map(|it| format!(".reg .u64 {it}; ld.param.u64 {it}, [given_{it}];")).concat();
    format!(
        ".visible .entry {name}({params}) {{
            {loads}
            .reg .u64 i, j, k;
            .reg .b32 x, y, z, word<4>;
            .reg .b16 half;
            .reg .pred beyond;
            mov.u32 x, %ctaid.x; mov.u32 y, %ntid.x; mov.u32 z, %tid.x;
            cvt.u64.u32 k, z; mad.wide.u32 k, x, y, k;
            rem.u64 i, k, width; div.u64 k, k, width;
            rem.u64 j, k, height; div.u64 k, k, height;
            setp.ge.u64 beyond, k, depth;
            @beyond ret;
            mad.lo.u64 start, i, {bytes}, start;
            mad.lo.u64 start, j, row, start;
            mad.lo.u64 start, k, layer, start;
            add.u64 i, i, x0; mul.lo.u64 i, i, {bytes}; cvt.u32.u64 x, i;
            add.u64 j, j, y0; cvt.u32.u64 y, j;
            add.u64 k, k, z0; cvt.u32.u64 z, k;
            {copy}
            ret;
        }}\n"
    )
}
