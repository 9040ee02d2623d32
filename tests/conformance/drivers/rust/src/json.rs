//! Between the suite's JSON and the library's types.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde_json::{Map, Value, from_value, json};
use tensorlease::{
    DataType, Layout, MemoryKind, ModelInfo, Options, Outputs, Parameter, Tensor, TensorSpec,
};

use crate::failure::Result;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn millis(value: &Value) -> Option<Duration> {
    value.as_u64().map(Duration::from_millis)
}

fn entries(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let entries = value.as_object().into_iter().flatten();
    entries.map(|(name, value)| (name.as_str(), value))
}

pub fn inputs(command: &Value) -> Result<Vec<(&str, Tensor<'static>)>> {
    let decode = |(name, value)| Ok((name, tensor(value)?));
    entries(&command["inputs"]).map(decode).collect()
}

fn tensor(value: &Value) -> Result<Tensor<'static>> {
    let shape: Vec<usize> = from_value(value["shape"].clone())?;
    let values = value["values"].clone();
    let datatype = DataType::from_str_name(&format!("DATA_TYPE_{}", text(&value["datatype"])));
    Ok(match datatype.unwrap_or_default() {
        DataType::Int32 => Tensor::new(&shape, &from_value::<Vec<i32>>(values)?).into_owned(),
        DataType::Int64 => Tensor::new(&shape, &from_value::<Vec<i64>>(values)?).into_owned(),
        DataType::Fp32 => Tensor::new(&shape, &from_value::<Vec<f32>>(values)?).into_owned(),
        DataType::Bytes => {
            Tensor::from_strings(&shape, from_value::<Vec<String>>(value["strings"].clone())?)
        }
        other => {
            let bytes = std::fs::read(text(&value["file"]))?;
            Tensor::from_bytes(other, &shape, &bytes).into_owned()
        }
    })
}

pub fn layout(command: &Value) -> Result<Layout> {
    let mut layout = Layout::new();
    for (name, shape) in entries(&command["shapes"]) {
        layout = layout.shape(name, &from_value::<Vec<usize>>(shape.clone())?);
    }
    for (name, size) in entries(&command["byte_sizes"]) {
        layout = layout.byte_size(name, from_value(size.clone())?);
    }
    if command["split"] == true {
        layout = layout.split();
    }
    if let Some(wait) = millis(&command["wait_ms"]) {
        layout = layout.wait(wait);
    }
    if command["memory"] == "cuda" {
        layout = layout.memory(MemoryKind::Cuda);
    }
    Ok(layout)
}

pub fn options(command: &Value) -> Options {
    let given = &command["options"];
    let mut options = Options::new()
        .id(text(&given["request_id"]))
        .priority(given["priority"].as_u64().unwrap_or_default())
        .trace(text(&given["traceparent"]), "");
    if let Some(timeout) = millis(&given["timeout_ms"]) {
        options = options.timeout(timeout);
    }
    if let Some(timeout) = millis(&given["queue_timeout_ms"]) {
        options = options.queue_timeout(timeout);
    }
    for (name, count) in entries(&given["classification"]) {
        options = options.classes(name, from_value(count.clone()).unwrap_or_default());
    }
    for name in given["outputs"].as_array().into_iter().flatten() {
        options = options.output(text(name));
    }
    for (name, value) in entries(&given["parameters"]) {
        let parameter = (value.as_bool().map(Parameter::from))
            .or_else(|| value.as_i64().map(Parameter::from))
            .or_else(|| value.as_f64().map(Parameter::from));
        options = options.parameter(name, parameter.unwrap_or_else(|| text(value).into()));
    }
    for (name, value) in entries(&given["headers"]) {
        options = options.header(name, text(value));
    }
    if given["split"] == true {
        options = options.split();
    }
    if command["end"] == true {
        options = options.last_step();
    }
    options
}

pub fn description(model: &ModelInfo) -> Value {
    let spec = |spec: &TensorSpec| {
        let datatype = type_name(spec.datatype());
        json!({"name": spec.name, "datatype": datatype, "shape": spec.shape})
    };
    json!({
        "inputs": model.inputs.iter().map(spec).collect::<Value>(),
        "outputs": model.outputs.iter().map(spec).collect::<Value>(),
        "max_batch_size": model.max_batch_size,
        "decoupled": model.decoupled,
        "stateful": model.stateful,
    })
}

pub fn result(outputs: &Outputs<'_>) -> Result<Value> {
    let output = |(name, tensor): (&str, _)| Ok((name.to_owned(), encode(tensor)?));
    let parameter = |(name, value): (&String, &Parameter)| match value {
        Parameter::BoolValue(value) => (name.clone(), json!(value)),
        Parameter::IntValue(value) => (name.clone(), json!(value)),
        Parameter::DoubleValue(value) => (name.clone(), json!(value)),
        Parameter::StringValue(value) => (name.clone(), json!(value)),
    };
    Ok(json!({
        "outputs": outputs.iter().map(output).collect::<Result<Map<_, _>>>()?,
        "parameters": outputs.parameters.iter().map(parameter).collect::<Map<_, _>>(),
        "request_id": outputs.id,
        "version": outputs.version,
    }))
}

fn encode(tensor: &Tensor<'_>) -> Result<Value> {
    static FILES: AtomicU64 = AtomicU64::new(0);
    let mut value = json!({"datatype": type_name(tensor.datatype()), "shape": tensor.shape()});
    match tensor.datatype() {
        DataType::Int32 => value["values"] = json!(tensor.values::<i32>()?),
        DataType::Int64 => value["values"] = json!(tensor.values::<i64>()?),
        DataType::Fp32 => value["values"] = json!(tensor.values::<f32>()?),
        DataType::Bytes => {
            let strings = tensor.strings()?.into_iter();
            value["strings"] = strings.map(String::from_utf8_lossy).collect();
        }
        _ => {
            let file = format!("output-{}", FILES.fetch_add(1, Ordering::Relaxed));
            std::fs::write(&file, tensor.bytes())?;
            value["file"] = json!(file);
        }
    }
    Ok(value)
}

fn type_name(datatype: DataType) -> &'static str {
    datatype.as_str_name().trim_start_matches("DATA_TYPE_")
}
