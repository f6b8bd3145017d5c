// Holds one model in onnxruntime-web for judges.py: web.js MODEL THREADS. Requests and replies are lines of JSON.
// The first request has the inputs, and gets the outputs. Each later one gets the seconds of one more run.
const fs = require("fs");
const readline = require("readline");
const ort = require("onnxruntime-web");

const [path, threads] = process.argv.slice(2);
const arrays = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, int32: Int32Array, int64: BigInt64Array,
  float32: Float32Array, float64: Float64Array,
};
const unpacked = ({ type, dims, data }) =>
  new ort.Tensor(type, new arrays[type](new Uint8Array(Buffer.from(data, "base64")).buffer), dims);
const packed = ({ type, dims, data }) =>
  ({ type, dims, data: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64") });

let session, feed;

async function answer(inputs) {
  if (!inputs) {
    const start = performance.now();
    await session.run(feed);
    return { seconds: (performance.now() - start) / 1000 };
  }
  ort.env.wasm.numThreads = Number(threads);
  session = await ort.InferenceSession.create(fs.readFileSync(path), { executionProviders: ["wasm"] });
  feed = Object.fromEntries(Object.entries(inputs).map(([name, tensor]) => [name, unpacked(tensor)]));
  const outputs = await session.run(feed);
  return { outputs: session.outputNames.map((name) => packed(outputs[name])) };
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await answer(JSON.parse(line)).catch((error) => ({ error: String(error) }))));
  }
  process.exit();
})();
