/** Requests on the caller's own arrays, which go inline or are packed into an idle lease. */

import type { Deadline } from "./deadline.js";
import type { ModelHandle } from "./model-handle.js";
import { encodeOutput, type InferOptions } from "./options.js";
import { newMemory, PendingRequest } from "./pending-request.js";
import type { Region } from "./region.js";
import type { Result } from "./result.js";
import type { ScratchLeases } from "./scratch-leases.js";
import type { Results } from "./stream.js";
import { type Encoded, encodeInputs, type Inputs } from "./tensor.js";
import type { pb } from "./wire.js";

/** Inputs or outputs of up to this total size are sent inline. */
const INLINE_BYTES = 4096;
/** Inputs of up to this go inline if they get no lease. The daemon takes requests of 64 MiB. */
const MOST_INLINE_BYTES = 63 << 20;
const ALIGNMENT = 64;

/** A call's arguments. `request` has the options that need no layout, and is completed here. */
export interface PlainCall {
  inputs: Inputs;
  request: pb.InferRequest;
  options: InferOptions;
  deadline: Deadline;
}

export function inferPlain(model: ModelHandle, call: PlainCall): Promise<Result> {
  const noteRoom = ({ outputRoomWanted }: pb.InferResponse) => {
    model.outputRoom = Math.max(Number(outputRoomWanted), Math.floor(model.outputRoom / 2));
  };
  return model.withInfo(call.deadline, async (info) => {
    const room = model.outputRoom > INLINE_BYTES ? model.outputRoom : 0;
    return (await prepare(model, info, call, { room })).infer(newMemory, noteRoom);
  });
}

export function streamPlain(model: ModelHandle, call: PlainCall): Promise<Results> {
  return model.withInfo(call.deadline, async (info) =>
    (await prepare(model, info, call, { isStream: true })).stream(),
  );
}

async function prepare(
  model: ModelHandle,
  info: pb.ModelInfo,
  { inputs, request, options, deadline }: PlainCall,
  { room = 0, isStream = false },
): Promise<PendingRequest> {
  const encoded = encodeInputs(info, inputs);
  const isInline = encoded.reduce((total, { bytes }) => total + bytes.length, 0) <= INLINE_BYTES;
  const packed = isInline ? 0 : encoded.reduce((total, input) => total + packedSize(input), 0);
  request.model = model.name;
  request.version = model.version;
  request.outputs = outputNames(info, options).map((name) => encodeOutput(name, options));

  const cache = await model.keeper.cache(deadline);
  const region = await takeRegion(cache.scratch, packed, room, options.waitForRoom ?? 0, deadline);
  if (region && isStream) {
    cache.scratch.forget(region); // Its reader may be the one who waits.
  }
  const hasRoom = region && room > 0 && region.byteSize >= packed + room;
  request.outputRoom = hasRoom ? region.slice(packed, room) : undefined;
  if (region && !isInline) {
    request.inputs = await pack(encoded, region, deadline);
  } else {
    request.inputs = encoded.map(({ bytes, ...tensor }) => ({ ...tensor, data: bytes }));
  }
  return new PendingRequest(cache.session, request, region, deadline, () => region?.giveBack());
}

/** None means all. An output must be named to be classified, and then so must the others. */
function outputNames(info: pb.ModelInfo, options: InferOptions): readonly string[] {
  const { outputs = [], classification } = options;
  if (outputs.length > 0 || !classification) {
    return outputs;
  }
  return [...new Set([...info.outputs.map(({ name }) => name), ...Object.keys(classification)])];
}

/** What can travel inline does so if there is no room for it. */
async function takeRegion(
  scratch: ScratchLeases,
  packed: number,
  room: number,
  wait: number,
  deadline: Deadline,
): Promise<Region | undefined> {
  const withRoom = room > 0 ? await scratch.takeIfFree(packed + room, 0, deadline) : undefined;
  if (withRoom || packed === 0) {
    return withRoom;
  }
  return packed > MOST_INLINE_BYTES
    ? scratch.takeInTurn(packed, wait, deadline)
    : scratch.takeIfFree(packed, wait, deadline);
}

/** If it fails, the region is given back after the last copy. */
async function pack(inputs: Encoded[], region: Region, deadline: Deadline): Promise<pb.Tensor[]> {
  const copyAll = async () => {
    const tensors: pb.Tensor[] = [];
    let offset = 0;
    for (const input of inputs) {
      const { bytes, ...tensor } = input;
      await region.write(bytes, offset);
      tensors.push({
        ...tensor,
        slice: bytes.length > 0 ? region.slice(offset, bytes.length) : undefined,
      });
      offset += packedSize(input);
    }
    return tensors;
  };
  const copying = copyAll();
  return deadline.race(copying).catch((error) => {
    const giveBack = () => region.giveBack();
    copying.then(giveBack, giveBack);
    throw error;
  });
}

function packedSize({ bytes }: Encoded): number {
  return Math.ceil(bytes.length / ALIGNMENT) * ALIGNMENT;
}
