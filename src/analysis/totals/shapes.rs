//! Operators by the shapes of their inputs, and how near to the GPU's peaks they ran.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::sums::JobSums;
use crate::analysis::kernels::operator_calls::OperatorSum;
use crate::analysis::tables::operator_inputs::Shape;
use crate::trace::activity::{Name, Nanos};

/// The calls of one operator with the same inputs. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct ShapeTotal {
    pub input_shapes: Vec<Shape>,
    pub input_types: Vec<String>,
    pub calls: u64,
    pub gpu_ns: Nanos,
    /// These four are known only for products, convolutions and attention.
    pub flops_per_s: Option<f64>,
    pub bytes_per_s: Option<f64>,
    pub share_of_peak_flops: Option<f64>,
    pub share_of_peak_bandwidth: Option<f64>,
    /// This is true if the operator may have done fewer FLOPs than its shapes suggest.
    pub is_upper_bound: bool,
}

/// Returns the `top` shapes with the most time for each operator's name.
pub fn shape_totals(job: &JobSums, top: usize) -> BTreeMap<&Name, Vec<ShapeTotal>> {
    let mut by_shape = BTreeMap::<_, OperatorSum>::new();
    for ((name, inputs), &sum) in &job.sums.operator_calls {
        by_shape.entry((name, inputs.tensors())).or_default().add(sum);
    }
    let mut totals = BTreeMap::<_, Vec<_>>::new();
    for ((name, (input_shapes, input_types)), sum) in by_shape {
        let [flops_per_s, bytes_per_s] = sum.rates(sum.counted_time);
        let [share_of_peak_flops, share_of_peak_bandwidth] = sum.shares_of_peak(sum.counted_time);
        let total = ShapeTotal {
            input_shapes,
            input_types,
            calls: sum.calls,
            gpu_ns: sum.time,
            flops_per_s,
            bytes_per_s,
            share_of_peak_flops,
            share_of_peak_bandwidth,
            is_upper_bound: sum.is_upper_bound,
        };
        totals.entry(name).or_default().push(total);
    }
    for shapes in totals.values_mut() {
        shapes.sort_by_key(|total| Reverse(total.gpu_ns));
        shapes.truncate(top);
    }
    totals
}
