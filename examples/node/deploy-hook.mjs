// A deploy hook on the raw wire: npm install && node deploy-hook.mjs STATE BUNDLE
import { readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { decode, encode } from "@msgpack/msgpack";
import { Request } from "zeromq";

const [state, bundle] = process.argv.slice(2);
// Without these two, ZeroMQ waits for an absent supervisor for ever.
const socket = new Request({ linger: 0, receiveTimeout: 60_000 });
socket.connect(readFileSync(join(state, "endpoint"), "utf8"));
await socket.send([encode({ v: 1, id: "1", op: "deploy" }), encode({ path: resolve(bundle) })]);
const [header, receipt] = (await socket.receive()).map((frame) => decode(frame));
socket.close();
if (header.ok) {
  console.log(`${receipt.generation} is live after ${receipt.swap_ms} ms`);
} else {
  console.error(`${header.error.code}: ${header.error.message} ${header.error.remedy}`);
  process.exitCode = 1;
}
