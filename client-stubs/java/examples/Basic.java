import java.util.Arrays;
import java.util.Map;
import tensorlease.Client;
import tensorlease.Lease;
import tensorlease.Model;
import tensorlease.Result;
import tensorlease.Tensor;

/** Runs the add/sub model "simple", first on ordinary arrays and then in a lease. */
class Basic {
  public static void main(String[] arguments) {
    try (Client client = Client.connect()) { // $TENSORLEASE_SOCKET, or see Client.builder
      Model model = client.model("simple");

      // Simplest: arrays in, arrays out.
      int[] numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      Tensor tensor = Tensor.of(numbers, 1, 16);
      Result result = model.infer(Map.of("INPUT0", tensor, "INPUT1", tensor));
      System.out.println(Arrays.toString(result.get("OUTPUT0").toInts()));

      // Fastest: write straight into the memory that Triton reads.
      try (Lease lease = model.lease()) {
        lease.write("INPUT1", tensor);
        for (int frame = 0; frame < 3; frame++) {
          lease.input("INPUT0").putInt(0, 10 * frame);
          System.out.println(lease.infer().get("OUTPUT0").buffer().getInt(0));
        }
      }
    }
  }
}
