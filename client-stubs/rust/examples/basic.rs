//! Runs the add/sub model `simple`, first on ordinary slices and then in a lease.

use tensorlease::{Client, Layout, Tensor};

#[tokio::main]
async fn main() -> tensorlease::Result<()> {
    let client = Client::connect().await?; // $TENSORLEASE_SOCKET, or see Client::builder
    let model = client.model("simple").await?;

    // Simplest: slices in, slices out.
    let ones = Tensor::new(&[1, 16], &[1_i32; 16]);
    let inputs = [("INPUT0", ones.clone()), ("INPUT1", ones)];
    let outputs = model.infer(&inputs).await?;
    println!("{:?}", outputs["OUTPUT0"].values::<i32>()?);

    // Fastest: write straight into the memory that Triton reads.
    let mut lease = model.lease(&Layout::new()).await?;
    for frame in 0..3 {
        lease.input::<i32>("INPUT0").await?.fill(frame);
        lease.input::<i32>("INPUT1").await?.fill(10);
        println!("{:?}", lease.infer().await?["OUTPUT0"].values::<i32>()?);
    }
    Ok(())
}
