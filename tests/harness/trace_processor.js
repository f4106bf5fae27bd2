// Runs Perfetto's WebAssembly trace processor under Node.js, with its RPC protocol on stdin and
// stdout. Perfetto's script expects to be a browser's worker, so this supplies what it looks for.
//
//   node trace_processor.js WORKER_SCRIPT WASM

const fs = require("node:fs");
const vm = require("node:vm");

const [workerScript, wasm] = process.argv.slice(2).map((path) => fs.readFileSync(path));

globalThis.self = globalThis;
globalThis.WorkerGlobalScope = class {};
globalThis.location = { href: "file:///" };
globalThis.XMLHttpRequest = class {
  open() {}
  send() {
    this.response = wasm;
  }
};
console.log = console.warn = () => {};

// The first module that the script compiles is a test for 64-bit memory, which newer versions of
// Node.js have. That test must fail, since we have only the 32-bit trace processor.
const { Module } = WebAssembly;
WebAssembly.Module = function () {
  WebAssembly.Module = Module;
  throw new Error("64-bit memory is turned off");
};

// The script refuses to run where it sees the global `process`, so a parameter hides that.
vm.compileFunction(workerScript.toString(), ["process"])(undefined);

const { port1: ours, port2: theirs } = new MessageChannel();
self.onmessage({ data: theirs });
ours.on("message", (reply) => process.stdout.write(reply));
process.stdin.on("data", (request) => ours.postMessage(new Uint8Array(request)));
process.stdin.on("end", () => process.exit());
