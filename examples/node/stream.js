// Streams a matrix of 6 MiB up to a Tenside server, searches it with a stored program, streams every
// score down, and reads an error's reason.
//
//   npm ci && node stream.js [HOST:PORT | unix:///PATH]

import { join } from "node:path";
import { Readable } from "node:stream";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [ROWS, WIDTH, QUERIES] = [4096, 384, 300];
const CHUNK_BYTES = 1 << 20;

const protos = protoLoader.loadSync("tenside/v1/service.proto", {
  includeDirs: [join(import.meta.dirname, "../../proto")],
  // Without this, the loader wants `transposeB`, and drops `transpose_b` in silence.
  keepCase: true,
  enums: String,
  longs: Number,
});
const { TensorService } = grpc.loadPackageDefinition(protos).tenside.v1;
const address = process.argv[2] ?? "127.0.0.1:50051";
const client = new TensorService(address, grpc.credentials.createInsecure());
const headers = new grpc.Metadata();

/** Scores each query against the table, and picks the best three rows. */
const PROGRAM = {
  name: "search",
  parameters: ["q"],
  steps: [
    { outputs: ["all"], matmul: { a: "q", b: "docs", transpose_b: true } },
    { outputs: ["best", "rows"], top_k: { input: "all", k: 3 } },
  ],
  results: ["all", "rows"],
};

/**
 * @param {string} method
 * @param {object} request
 */
function call(method, request) {
  return promisify(client[method]).call(client, request, headers);
}

/**
 * Fetches the best rows, and leaves every score on the server under the name "scores".
 * @param {number[]} shape
 * @param {Buffer} data
 */
function search(shape, data) {
  return call("Run", {
    program: "search",
    inputs: { q: { dtype: "DTYPE_F32", shape, data } },
    fetch: ["rows"],
    keep: { all: "scores" },
    as_values: true,
  });
}

/**
 * @param {string} name
 * @param {number[]} shape
 * @param {Buffer} data
 */
function upload(name, shape, data) {
  function* messages() {
    yield { header: { name, dtype: "DTYPE_F32", shape } };
    for (let start = 0; start < data.length; start += CHUNK_BYTES) {
      yield { chunk: data.subarray(start, start + CHUNK_BYTES) };
    }
  }
  return new Promise((resolve, reject) => {
    const stream = client.Upload(headers, (error, answer) =>
      error ? reject(error) : resolve(answer.tensor),
    );
    Readable.from(messages()).pipe(stream);
  });
}

/** @param {string} name */
async function download(name) {
  let bytes = new Uint8Array();
  let filled = 0;
  for await (const { header, chunk } of client.Download({ name }, headers)) {
    if (header) {
      bytes = new Uint8Array(header.length);
    } else {
      bytes.set(chunk, filled);
      filled += chunk.length;
    }
  }
  return new Float32Array(bytes.buffer);
}

/**
 * Stands in for embeddings, with numbers from -8 to 7.
 * @param {number} count
 */
function sample(count) {
  let state = 1;
  return Float32Array.from({ length: count }, () => {
    state = (Math.imul(state, 1664525) + 1013904223) | 0;
    return state >> 28;
  });
}

const { session } = await call("CreateSession", {});
headers.set("tenside-session", session.id);
try {
  const table = Buffer.from(sample(ROWS * WIDTH).buffer);
  const docs = await upload("docs", [ROWS, WIDTH], table);
  console.log(`uploaded ${docs.size_bytes} bytes`);

  await call("RegisterProgram", PROGRAM);
  // The queries are the table's first rows.
  const found = await search([QUERIES, WIDTH], table.subarray(0, 4 * QUERIES * WIDTH));
  console.log(`nearest to row 0: ${found.outputs.rows.int_values.slice(0, 3).join(" ")}`);

  const scores = await download("scores");
  console.log(`downloaded ${scores.length} scores, the last ${scores.at(-1)}`);

  await search([1, 2], table.subarray(0, 8)).catch((error) => {
    const [reason] = error.metadata.get("tenside-reason");
    console.log(`a narrow query: ${reason}: ${error.details}`);
  });
} finally {
  await call("CloseSession", {});
  client.close();
}
