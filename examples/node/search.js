// Asks a question of shared/ask, the search that docs/getting-started.md builds.
//
//   npm ci && node search.js [HOST:PORT | unix:///PATH]

import { join } from "node:path";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const protos = protoLoader.loadSync("tenside/v1/service.proto", {
  includeDirs: [join(import.meta.dirname, "../../proto")],
  // Without this, the loader wants `stringValues`, and drops `string_values` in silence.
  keepCase: true,
  enums: String,
  longs: Number,
  // So that an answer with no rows has empty lists, and not missing ones.
  arrays: true,
});
const { TensorService } = grpc.loadPackageDefinition(protos).tenside.v1;
const address = process.argv[2] ?? "127.0.0.1:50051";
const client = new TensorService(address, grpc.credentials.createInsecure());

const request = {
  program: "shared/ask",
  inputs: {
    question: { string_values: ["I forgot my password"] },
    team: { dtype: "DTYPE_I64", int_values: [2] },
  },
  as_values: true,
};
const { outputs } = await promisify(client.Run).call(client, request);
outputs.texts.string_values.forEach((text, at) => {
  console.log(`${outputs.scores.values[at].toFixed(1)} ${text}`);
});
client.close();
