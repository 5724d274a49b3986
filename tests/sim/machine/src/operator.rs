//! The `aclnn` operators that fill and add contiguous tensors. One call plans each, and a second queues it.

use std::collections::BTreeMap;

use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::element::{Element, Number};
use crate::queue::{Addend, Work};
use crate::state::{State, calls};

#[derive(Clone)]
struct Tensor {
    start: u64,
    shape: Vec<u64>,
    data_type: i32,
    contiguous: bool,
}

impl Tensor {
    fn element(&self) -> Outcome<Element> {
        Element::from_c(self.data_type)
    }

    fn len(&self) -> Outcome<u64> {
        Ok(self.shape.iter().fold(self.element()?.size() as u64, |len, &side| len.saturating_mul(side)))
    }
}

/// An `aclOpExecutor`. It runs once.
struct Plan {
    work: Work,
    workspace: u64,
}

/// The objects on the host that describe operators, by their handles.
#[derive(Default)]
pub(crate) struct Operators {
    tensors: BTreeMap<u64, Tensor>,
    scalars: BTreeMap<u64, Number>,
    plans: BTreeMap<u64, Plan>,
}

calls!(operator_call(s, a) {
    "aclDestroyTensor" => {
        s.operators.tensors.remove(&a[0]).map_or_else(|| s.not_live("tensor", a[0]), |_| Ok(()))
    },
    "aclDestroyScalar" => {
        s.operators.scalars.remove(&a[0]).map_or_else(|| s.not_live("scalar", a[0]), |_| Ok(()))
    },
    "aclnnInplaceZeroGetWorkspaceSize" => s.plan_fill(a, Number::Integer(0), 1),
    "aclnnInplaceOneGetWorkspaceSize" => s.plan_fill(a, Number::Integer(1), 1),
    "aclnnInplaceFillScalarGetWorkspaceSize" => s.scalar(a[1]).and_then(|value| s.plan_fill(a, value, 2)),
    "aclnnInplaceAddGetWorkspaceSize" => s.plan_add(a, Self::tensor_addend, a[0], 3),
    "aclnnInplaceAddsGetWorkspaceSize" => s.plan_add(a, Self::scalar_addend, a[0], 3),
    "aclnnAddGetWorkspaceSize" => s.plan_add(a, Self::tensor_addend, a[3], 4),
    "aclnnAddsGetWorkspaceSize" => s.plan_add(a, Self::scalar_addend, a[3], 4),
    "aclnnInplaceZero" | "aclnnInplaceOne" | "aclnnInplaceFillScalar" | "aclnnInplaceAdd" | "aclnnInplaceAdds"
    | "aclnnAdd" | "aclnnAdds" => s.run_plan(a),
});

impl State {
    pub(crate) fn create_tensor(&mut self, args: Args) -> Outcome<u64> {
        let list = |index| (0..args[1]).map(|at| args.read::<u64>(index, at)).collect::<Outcome<Vec<_>>>();
        let (shape, strides, data_type) = (list(0)?, list(3)?, args.int(2));
        let (mut contiguous, mut expected) = (true, 1u64);
        for (&side, &stride) in shape.iter().zip(&strides).rev() {
            contiguous &= side == 1 || stride == expected;
            expected = expected.saturating_mul(side);
        }
        // An unknown type is refused by the operator, which can say why.
        let size = Element::from_c(data_type).map_or(0, Element::size) as u64;
        let (start, handle) = (args[8].wrapping_add(args[4].wrapping_mul(size)), self.new_handle());
        let tensor = Tensor { start, shape, data_type, contiguous: contiguous || expected == 0 };
        self.operators.tensors.insert(handle, tensor);
        Ok(handle)
    }

    pub(crate) fn create_scalar(&mut self, args: Args) -> Outcome<u64> {
        let value = match args.int(1) {
            0 => Number::Float(args.read::<f32>(0, 0)?.into()),
            3 => Number::Integer(args.read::<i32>(0, 0)?.into()),
            4 | 12 => Number::Integer(args.read::<u8>(0, 0)?.into()),
            9 | 10 => Number::Integer(args.read(0, 0)?),
            11 => Number::Float(args.read(0, 0)?),
            _ => return refuse(ACLNN_PARAM_INVALID, "the simulator has no scalars of this type"),
        };
        let handle = self.new_handle();
        self.operators.scalars.insert(handle, value);
        Ok(handle)
    }

    fn not_live<T>(&mut self, kind: &str, handle: u64) -> Outcome<T> {
        require(handle != 0, ACLNN_PARAM_NULLPTR, "an argument is null")?;
        self.stale(kind, handle)
    }

    fn scalar(&mut self, handle: u64) -> Outcome<Number> {
        self.operators.scalars.get(&handle).copied().map_or_else(|| self.not_live("scalar", handle), Ok)
    }

    fn tensor(&mut self, handle: u64) -> Outcome<Tensor> {
        let Some(tensor) = self.operators.tensors.get(&handle) else {
            return self.not_live("tensor", handle);
        };
        require(tensor.contiguous, ACLNN_PARAM_INVALID, "the simulator takes only contiguous tensors")?;
        Ok(tensor.clone())
    }

    /// The address of a tensor that has the shape and type of `model`.
    fn tensor_like(&mut self, handle: u64, model: &Tensor) -> Outcome<u64> {
        let tensor = self.tensor(handle)?;
        let alike = tensor.shape == model.shape && tensor.data_type == model.data_type;
        require(alike, ACLNN_PARAM_INVALID, "the simulator neither broadcasts nor converts")?;
        Ok(tensor.start)
    }

    fn tensor_addend(&mut self, handle: u64, left: &Tensor) -> Outcome<Addend> {
        self.tensor_like(handle, left).map(Addend::At)
    }

    fn scalar_addend(&mut self, handle: u64, left: &Tensor) -> Outcome<Addend> {
        Ok(Addend::Word(left.element()?.word_of(self.scalar(handle)?)))
    }

    fn plan_fill(&mut self, args: Args, value: Number, outputs: usize) -> Outcome {
        let tensor = self.tensor(args[0])?;
        let work =
            Work::Fill { at: tensor.start, len: tensor.len()?, word: tensor.element()?.word_of(value) };
        self.keep_plan(work, args, outputs)
    }

    fn plan_add(
        &mut self,
        args: Args,
        addend: fn(&mut Self, u64, &Tensor) -> Outcome<Addend>,
        result: u64,
        outputs: usize,
    ) -> Outcome {
        let left = self.tensor(args[0])?;
        let (element, len) = (left.element()?, left.len()?);
        require(element.can_add(), ACLNN_PARAM_INVALID, "the simulator adds only float32 and integers")?;
        let (right, scale) = (addend(self, args[1], &left)?, self.scalar(args[2])?);
        let to = self.tensor_like(result, &left)?;
        self.keep_plan(Work::Add { to, left: left.start, right, len, element, scale }, args, outputs)
    }

    /// Gives the workspace's size and the executor, in the two arguments from `outputs` on.
    fn keep_plan(&mut self, work: Work, args: Args, outputs: usize) -> Outcome {
        let (size, executor) = (args.out(outputs)?, args.out(outputs + 1)?);
        let (handle, workspace) = (self.new_handle(), self.config.operator_workspace);
        self.operators.plans.insert(handle, Plan { work, workspace });
        size.put(workspace)?;
        executor.put(handle)
    }

    fn run_plan(&mut self, args: Args) -> Outcome {
        let Some(Plan { work, workspace }) = self.operators.plans.remove(&args[2]) else {
            return self.not_live("executor", args[2]);
        };
        let stream = self.own_stream(args[3])?;
        if workspace > 0 {
            require(args[0] != 0 && args[1] >= workspace, ACLNN_PARAM_INVALID, "the workspace is too small")?;
            self.submit(stream, Work::Fill { at: args[0], len: workspace, word: u64::MAX })?;
        }
        if work.touches().all(|touch| touch.len == 0) { Ok(()) } else { self.submit(stream, work) }
    }
}
