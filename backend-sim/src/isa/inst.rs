//! An instruction of any kind, in the form in which it is executed.

use super::conversion::Conversion;
use super::wave::{Context, Flow, Wave};
use super::{access, image, matrix, scalar, vector};
use crate::Fault;

// A plain tag is quicker to branch on than one hidden in a field.
#[repr(u8)]
pub enum Inst {
    Nothing,
    Scalar(scalar::Arithmetic),
    Control(scalar::Control),
    ScalarLoad(scalar::Load),
    Vector(vector::Arithmetic),
    CrossLane(vector::CrossLane),
    Dual(Box<vector::Dual>),
    Uniform(Box<vector::Uniform>),
    Conversion(Box<Conversion>),
    Matrix(Box<matrix::Product>),
    Access(access::Access),
    ToShared(Box<access::ToShared>),
    Transposed(Box<access::Transposed>),
    Image(Box<image::Inst>),
}

impl Inst {
    /// The wave's program counter is already past this instruction.
    #[inline]
    pub fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<Flow, Fault> {
        match self {
            Self::Nothing => {}
            Self::Scalar(inst) => inst.execute(wave),
            Self::Control(inst) => return inst.execute(wave, context),
            Self::ScalarLoad(inst) => inst.execute(wave, context)?,
            Self::Vector(inst) => inst.execute(wave, context.workspace)?,
            Self::CrossLane(inst) => inst.execute(wave)?,
            Self::Dual(inst) => inst.execute(wave, context.workspace)?,
            Self::Uniform(inst) => inst.execute(wave, context.workspace)?,
            Self::Conversion(inst) => inst.execute(wave),
            Self::Matrix(inst) => inst.execute(wave, context)?,
            Self::Access(inst) => inst.execute(wave, context)?,
            Self::ToShared(inst) => inst.execute(wave, context)?,
            Self::Transposed(inst) => inst.execute(wave, context)?,
            Self::Image(inst) => inst.execute(wave, context)?,
        }
        Ok(Flow::Next)
    }
}
