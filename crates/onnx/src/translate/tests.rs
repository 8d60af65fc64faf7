//! Translates small models, written as text, and looks at their graphs.

use std::sync::Arc;

use tenside_core::backend::{Backend, Backends};
use tenside_core::error::Reason;
use tenside_core::memory::Pool;
use tenside_cpu::{Cpu, InstructionSet};
use tenside_graph::Dim;

use super::*;
use crate::element_type::ElementType;
use crate::model::{Attribute, Constant, Dimension, Function, Node, Opset, ValueInfo, ValueType};

const FLOAT: ElementType = ElementType(1);

struct OnlyCpu(Arc<Cpu>);

impl Backends for OnlyCpu {
    fn open(&self, _: Device) -> Result<Arc<dyn Backend>> {
        Ok(self.0.clone())
    }
}

/// As in `y = Softmax x axis=-1`. A value with a `.` is a float, and one with a `,` a list.
fn node(line: &str) -> Node {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let mut node = Node {
        op_type: words.next().unwrap().into(),
        outputs: outputs.split_whitespace().map(String::from).collect(),
        ..Node::default()
    };
    for word in words {
        let Some((name, value)) = word.split_once('=') else {
            node.inputs.push(word.into());
            continue;
        };
        let attribute = if value.contains(',') {
            Attribute::Ints(value.split_terminator(',').flat_map(str::parse).collect())
        } else if value.contains('.') {
            Attribute::Float(value.parse().unwrap())
        } else {
            Attribute::Int(value.parse().unwrap())
        };
        node.attributes.push((name.into(), attribute));
    }
    node
}

fn opsets() -> Vec<Opset> {
    vec![Opset {
        domain: String::new(),
        version: 17,
    }]
}

/// A model with the f32 input `x`, whose lengths are numbers or names, and the output `y`.
fn model(shape: &str, lines: &str) -> Model {
    let dimension =
        |len: &str| (len.parse()).map_or(Dimension::Named(len.into()), Dimension::Fixed);
    let input = ValueInfo {
        name: "x".into(),
        value_type: ValueType::Tensor {
            element_type: FLOAT,
            shape: Some(shape.split(',').map(dimension).collect()),
        },
    };
    let output = ValueInfo {
        name: "y".into(),
        value_type: ValueType::Undeclared,
    };
    let graph = model::Graph {
        nodes: lines.trim().lines().map(node).collect(),
        initializers: Vec::new(),
        inputs: vec![input],
        outputs: vec![output],
    };
    Model {
        opsets: opsets(),
        graph,
        functions: Vec::new(),
    }
}

/// Each weight is full of halves. Gives the graph, and the memory that it holds.
fn import(
    mut model: Model,
    weights: &[(&str, &[i64])],
    dtype: Option<DType>,
) -> Result<(Graph, u64)> {
    let pool = Pool::new(Budget::server(256 << 20));
    let cpu = OnlyCpu(Arc::new(Cpu::new(InstructionSet::Portable, 1, pool)));
    let options = Options {
        dtype,
        device: Device::Cpu,
        max_nodes: 1000,
        backends: &cpu,
        budget: cpu.0.budget(),
        cancel: &Cancel::default(),
    };
    for (name, lens) in weights {
        let builder = Builder::new(&cpu, options.budget, options.cancel, 0);
        let shape: Vec<_> = lens.iter().copied().map(Dim::Fixed).collect();
        let weight = Constant {
            element_type: FLOAT,
            tensor: builder
                .full(DType::F32, &shape, 0.5)?
                .as_constant()
                .cloned(),
        };
        model.graph.initializers.push((name.to_string(), weight));
    }
    let graph = translate(model, &options)?.graph;
    Ok((graph, options.budget.used()))
}

/// The ops that may need kernels, with the function of each elementwise one.
fn ops_of(shape: &str, lines: &str, weights: &[(&str, &[i64])]) -> String {
    let (graph, _) = import(model(shape, lines), weights, None).unwrap();
    let name = |node: &tenside_graph::Node| {
        let text = node.op.to_string();
        let name = text
            .split_once("function=")
            .map_or(&*text, |(_, rest)| rest);
        name.split(['(', ',']).next().unwrap().to_string()
    };
    let mut names: Vec<_> = graph.nodes().iter().map(name).collect();
    // A model with packed weights ends by making its result contiguous.
    names.pop_if(|last| last == "Copy");
    let free = ["CheckSignature", "Constant", "Reshape", "Transpose"];
    names.retain(|name| !free.contains(&name.as_str()));
    names.join(" ")
}

#[test]
fn work_on_shapes_leaves_only_sizes() {
    let lines = "
        shape = Shape x
        first = Constant value_ints=0,
        batch = Gather shape first
        rest = Constant value_ints=-1,4
        target = Concat batch rest axis=0
        y = Reshape x target";
    let (graph, _) = import(model("batch,6,2", lines), &[], None).unwrap();
    let reshape = &graph.nodes()[1..];
    assert_eq!(reshape.len(), 1, "{graph}");
    assert_eq!(
        reshape[0].op.to_string(),
        "Reshape(input=%0, shape=[%1, -1, 4])"
    );
}

#[test]
fn sizes_stay_sizes_when_they_are_reordered_as_in_pytorchs_pads() {
    let lines = "
        shape = Shape x
        flat = Concat shape shape axis=0
        rows = Constant value_ints=2,2
        pairs = Reshape flat rows
        last = Constant value_ints=-1,
        past = Constant value_ints=-3,
        axes = Constant value_ints=0,
        reversed = Slice pairs last past axes last
        columns = Transpose reversed
        pads = Reshape columns last
        y = Pad x pads";
    assert_eq!(ops_of("n,m", lines, &[]), "Pad");
}

#[test]
fn the_usual_convolutions_and_resizing_are_one_op_with_their_weights_prepared() {
    let ops = |lines, weight| ops_of("n,4,8,8", lines, &[("w", weight), ("b", &[4])]);
    assert_eq!(
        ops("y = Conv x w b pads=1,1,1,1", &[4, 4, 3, 3]),
        "PackedConv"
    );
    let transposed = "y = ConvTranspose x w b strides=2,2";
    assert_eq!(ops(transposed, &[4, 4, 2, 2]), "PackedConv");
    let doubled = "
        factors = Constant value_ints=1,1,2,2
        scales = Cast factors to=1
        y = Resize x  scales";
    assert_eq!(ops(doubled, &[]), "Resize");
}

#[test]
fn a_layer_norm_is_recognised_with_its_weight_and_bias_only_over_the_last_axes() {
    let lines = |axis| {
        format!(
            "mean = ReduceMean x axes={axis},
            centred = Sub x mean
            two = Constant value_float=2.0
            square = Pow centred two
            variance = ReduceMean square axes={axis},
            eps = Constant value_float=0.001
            sum = Add variance eps
            deviation = Sqrt sum
            unit = Div centred deviation
            scaled = Mul w unit
            y = Add scaled b"
        )
    };
    let weights: [(_, &[_]); 2] = [("w", &[8]), ("b", &[8])];
    assert_eq!(ops_of("n,8", &lines(1), &weights), "LayerNorm");
    assert!(!ops_of("n,8", &lines(0), &weights).contains("Norm"));
}

#[test]
fn a_weight_with_rows_of_its_own_stays_outside_an_rms_norm() {
    let lines = "
        square = Mul x x
        mean = ReduceMean square axes=-1,
        eps = Constant value_float=0.001
        sum = Add mean eps
        root = Sqrt sum
        inverse = Reciprocal root
        unit = Mul x inverse
        y = Mul unit w";
    assert_eq!(ops_of("4,8", lines, &[("w", &[8])]), "RmsNorm");
    assert_eq!(ops_of("4,8", lines, &[("w", &[4, 8])]), "RmsNorm Multiply");
}

#[test]
fn gelu_is_recognised_however_it_is_grouped_and_only_with_its_own_constants() {
    let gelu = |root: f32, product: &str| {
        let lines = format!(
            "root = Constant value_float={root}
            one = Constant value_float=1.0
            half = Constant value_float=0.5
            scaled = Div x root
            curve = Erf scaled
            gate = Add curve one
            {product}"
        );
        ops_of("n", &lines, &[])
    };
    for product in [
        "a = Mul x gate\ny = Mul a half",
        "a = Mul half x\ny = Mul gate a",
        "a = Mul gate half\ny = Mul x a",
    ] {
        assert_eq!(gelu(2f32.sqrt(), product), "Gelu");
        assert!(!gelu(1.41, product).contains("Gelu"));
    }
}

#[test]
fn softmax_is_recognised_over_an_axis_of_any_length() {
    let lines = "
        largest = ReduceMax x axes=1,
        shifted = Sub x largest
        terms = Exp shifted
        axes = Constant value_ints=1,
        sum = ReduceSum terms axes
        y = Div terms sum";
    for shape in ["2,5", "2,n"] {
        assert_eq!(ops_of(shape, lines, &[]), "Softmax");
    }
}

#[test]
fn silu_needs_the_sigmoid_of_its_own_factor() {
    assert_eq!(ops_of("n", "s = Sigmoid x\ny = Mul s x", &[]), "Silu");
    let other = ops_of("n", "r = Relu x\ns = Sigmoid r\ny = Mul s x", &[]);
    assert_eq!(other, "Relu Sigmoid Multiply");
}

#[test]
fn attention_is_recognised_unless_its_weights_are_read_elsewhere() {
    let lines = |last: &str| {
        format!(
            "heads = Transpose x perm=0,2,1,3
            keys = Transpose x perm=0,2,3,1
            scores = MatMul heads keys
            root = Constant value_float=2.0
            scaled = Div scores root
            masked = Add mask scaled
            weights = Softmax masked axis=3
            mixed = MatMul weights heads
            {last}"
        )
    };
    let ops = |last| ops_of("n,4,2,4", &lines(last), &[("mask", &[4, 4])]);
    assert_eq!(ops("y = Transpose mixed perm=0,2,1,3"), "Attention");
    assert!(!ops("y = Add mixed weights").contains("Attention"));
}

#[test]
fn attention_takes_the_condition_of_a_mask_that_only_hides_keys() {
    let ops = |hidden: &str| {
        let lines = format!(
            "keys = Transpose x perm=0,1,3,2
            scores = MatMul x keys
            zero = Constant value_float=0.0
            hidden = Constant value_float={hidden}
            seen = Less x zero
            mask = Where seen zero hidden
            masked = Add scores mask
            weights = Softmax masked axis=3
            y = MatMul weights x"
        );
        ops_of("n,2,4,4", &lines, &[])
    };
    assert_eq!(ops("-1.0e99"), "Less Attention");
    assert_eq!(ops("-10000.0"), "Less Where Attention");
}

#[test]
fn batch_norm_is_folded_into_a_convolution_whose_old_weights_are_freed() {
    let lines = "c = Conv x w\ny = BatchNormalization c v v v v";
    let weights: [(_, &[_]); 2] = [("w", &[64, 64, 3, 3]), ("v", &[64])];
    assert_eq!(ops_of("1,64,8,8", lines, &weights), "PackedConv");
    let (_graph, held) = import(model("1,64,8,8", lines), &weights, None).unwrap();
    assert!((147_456..150_000).contains(&held), "{held}");
}

#[test]
fn a_packed_weight_replaces_the_files_and_takes_in_a_scale_of_its_columns() {
    let weights: &[(&str, &[i64])] = &[("w", &[256, 256]), ("v", &[256])];
    assert_eq!(
        ops_of("n,256", "p = MatMul x w\ny = Mul p v", weights),
        "PackedMatmul"
    );
    let shared = model("n,256", "a = MatMul x w\ny = MatMul a w");
    assert_eq!(
        import(shared, &weights[..1], None).unwrap().1,
        4 * 256 * 256
    );
}

#[test]
fn a_weight_that_another_op_reads_too_is_not_packed() {
    let weights: &[(&str, &[i64])] = &[("w", &[16, 16])];
    assert_eq!(
        ops_of("16,16", "p = MatMul x w\ny = Sub p w", weights),
        "Matmul Subtract"
    );
}

#[test]
fn a_narrowed_weight_that_two_nodes_share_is_held_once() {
    let model = model("n,256", "a = MatMul x w\ny = MatMul a w");
    let (_graph, held) = import(model, &[("w", &[256, 256])], Some(DType::Q8_0)).unwrap();
    assert!((69_632..72_000).contains(&held), "{held}");
}

#[test]
fn a_constant_that_would_be_large_is_left_to_each_run() {
    let lines = "
        zero = Constant value_int=0
        one = Constant value_int=1
        many = Constant value_int=100000000
        y = Range zero many one";
    assert_eq!(ops_of("n", lines, &[]), "Arange");
}

#[test]
fn a_refusal_counts_every_op_that_is_not_supported_and_names_a_node_of_each() {
    let lines = "
        a = Novel x
        b = Novel a
        c = Relu x leak=1
        y = Other b c";
    let refusal = import(model("n", lines), &[], None).err().unwrap();
    assert_eq!(refusal.reason, Reason::Unsupported);
    assert_eq!(
        refusal.message,
        r#"the model uses what Tenside does not support: "Novel" (2 times, first at "a"); "Other" (once, at "y"); "Relu" (once, at "c"): the attribute "leak" is not supported"#
    );
}

#[test]
fn functions_that_call_themselves_or_multiply_are_refused() {
    let with_functions = |bodies: Vec<String>| {
        let mut model = model("n", "y = F0 x");
        model.functions = (bodies.iter().enumerate())
            .map(|(nth, body)| Function {
                name: format!("F{nth}"),
                opsets: opsets(),
                inputs: vec!["x".into()],
                outputs: vec!["y".into()],
                nodes: body.lines().map(node).collect(),
                ..Function::default()
            })
            .collect();
        import(model, &[], None).err().unwrap()
    };
    let endless = with_functions(vec!["y = F0 x".into()]);
    assert!(endless.message.contains("call themselves"), "{endless}");
    let doubling = (1..30).map(|next| format!("a = F{next} x\ny = F{next} a"));
    let huge = with_functions(doubling.chain(["y = Relu x".into()]).collect());
    assert!(huge.message.contains("limit of 1000 nodes"), "{huge}");
}

/// `chosen` is `Exp` of `x` if that has one row, and else the `y` of `otherwise`.
fn with_branch(shape: &str, otherwise: &str, after: &str) -> Result<Graph> {
    let branch = |name: &str, lines: &str| {
        let mut graph = model("1", lines).graph;
        graph.inputs.clear();
        (name.to_string(), Attribute::Graph(Box::new(graph)))
    };
    let lines = format!(
        "rows = Shape x end=1
        one = Constant value_ints=1,
        single = Equal rows one
        chosen = If single
        {after}"
    );
    let mut model = model(shape, &lines);
    for node in model.graph.nodes.iter_mut().filter(|x| x.op_type == "If") {
        node.attributes = vec![
            branch("then_branch", "y = Exp x"),
            branch("else_branch", otherwise),
        ];
    }
    Ok(import(model, &[], None)?.0)
}

#[test]
fn layers_are_recognised_in_a_branch_and_a_known_branch_is_no_node() {
    let silu = "s = Sigmoid x\ny = Mul s x";
    let text = |shape| {
        with_branch(shape, silu, "y = Neg chosen")
            .unwrap()
            .to_string()
    };
    let [open, known] = ["n,4", "2,4"].map(text);
    assert!(open.contains("If(") && open.contains("Exp"), "{open}");
    assert!(!known.contains("If(") && !known.contains("Exp"), "{known}");
    for text in [open, known] {
        assert!(text.contains("Silu") && !text.contains("Sigmoid"), "{text}");
    }
}

#[test]
fn a_size_from_inside_a_branch_is_worked_out_again_outside() {
    let doubled = "twice = Add rows rows\ny = Expand x twice";
    let after = "twice = Add rows rows\ny = Expand chosen twice";
    let graph = with_branch("n,1", doubled, after).unwrap();
    let is_sum = |line: &&str| line.contains("function=Add, a=%1, b=%1");
    let text = graph.to_string();
    let outer = text.lines().filter(|line| !line.starts_with(' '));
    assert_eq!(outer.filter(is_sum).count(), 1, "{text}");
}

#[test]
fn what_follows_branches_of_different_ranks_goes_inside_them() {
    let graph = with_branch(
        "n,4",
        "y = Unsqueeze x one",
        "y = Transpose chosen perm=1,0",
    );
    let text = graph.unwrap().to_string();
    let inside = |op| (text.lines()).any(|line| line.starts_with(' ') && line.contains(op));
    assert!(inside("Transpose(") && inside("Fail("), "{text}");
}

/// `{name}` quantised and dequantised, as `{name}_numbers`.
fn through_codes(name: &str, zero_point: &str) -> String {
    format!(
        "{name}_codes = QuantizeLinear {name} scale {zero_point}
{name}_numbers = DequantizeLinear {name}_codes scale {zero_point}"
    )
}

const QUANTIZATION: &str = "scale = Constant value_float=0.1
three = Constant value_int=3
unsigned = Cast three to=2
signed = Cast three to=3";

#[test]
fn codes_stay_codes_through_a_convolution_a_residual_and_a_pool() {
    let lines = [
        QUANTIZATION,
        &through_codes("x", "unsigned"),
        &through_codes("w", "signed"),
        "sums = Conv x_numbers w_numbers bias pads=1,1,1,1",
        &through_codes("sums", "unsigned"),
        "both = Add x_numbers sums_numbers\npositive = Relu both",
        &through_codes("positive", "unsigned"),
        "largest = MaxPool positive_numbers kernel_shape=2,2",
        "y = QuantizeLinear largest scale unsigned",
    ];
    let weights = [("w", &[8, 8, 3, 3][..]), ("bias", &[8])];
    assert_eq!(
        ops_of("2,8,5,5", &lines.join("\n"), &weights),
        "Quantize IntegerProduct Pool"
    );
}

#[test]
fn a_dynamically_quantised_layer_is_one_product() {
    let layer = "codes step zero = DynamicQuantizeLinear x
sums = MatMulInteger codes w_codes zero
scales = Mul step column
wide = Cast sums to=1
scaled = Mul wide scales
y = Add column scaled";
    let lines = [QUANTIZATION, &through_codes("w", "signed"), layer].join("\n");
    let weights = [("w", &[8, 20][..]), ("column", &[20])];
    assert_eq!(
        ops_of("3,8", &lines, &weights),
        "DynamicQuantize Multiply IntegerProduct"
    );
}

#[test]
fn quantised_weights_keep_eight_bits_and_stay_shared() {
    let layers = "hidden = Gemm x_numbers w_numbers transB=1";
    let lines = [
        QUANTIZATION,
        &through_codes("x", "unsigned"),
        &through_codes("w", "signed"),
        layers,
        &through_codes("hidden", "unsigned"),
        "y = Gemm hidden_numbers w_numbers transB=1",
    ];
    let model = model("n,512", &lines.join("\n"));
    let (_graph, bytes) = import(model, &[("w", &[512, 512])], None).unwrap();
    assert!((256 << 10..300 << 10).contains(&bytes), "{bytes}");
}
