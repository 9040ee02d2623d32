import { readSync, writeSync } from "node:fs";
import { type FileHandle, open } from "node:fs/promises";
import { Deadline } from "./deadline.js";
import { TensorLeaseError } from "./errors.js";
import type { Session } from "./session.js";
import { methods, pb } from "./wire.js";

/** Up to this size, a synchronous copy is quicker than handing the work to a thread. */
const MOST_SYNCHRONOUS_BYTES = 1 << 20;
const CHUNK_BYTES = 4 << 20;
const FILE_CHUNK_BYTES = 1 << 30;

let zeros: Uint8Array | undefined;

/** Where a region goes after a use. */
export interface RegionOwner {
  readonly session: Session;
  keep(region: Region): void;
  discard(region: Region): void;
}

/** The memory of one of the daemon's leases. Node cannot map it, so bytes are copied in and out. */
export class Region {
  readonly session: Session;
  readonly info: pb.LeaseInfo;
  /** Why it can be used no more, once that is so. */
  lost: TensorLeaseError | undefined;
  /** Whether an earlier use may have left bytes in it. */
  isUsed = false;
  readonly #owner: RegionOwner;
  /** Absent for GPU memory. */
  #file: FileHandle | undefined;

  constructor(owner: RegionOwner, info: pb.LeaseInfo) {
    this.session = owner.session;
    this.#owner = owner;
    this.info = info;
  }

  async open(): Promise<void> {
    const { info } = this;
    try {
      this.#file = this.isOnGpu ? undefined : await open(info.path, "r+");
    } catch (cause) {
      const { code, message } = cause as NodeJS.ErrnoException;
      const problem =
        code === "ENOENT"
          ? "this process does not see the daemon's /dev/shm. Share it: --ipc=container:NAME or " +
            "--ipc=host in Docker, one memory-backed emptyDir at /dev/shm in a pod"
          : message;
      throw new TensorLeaseError("MEMORY_UNAVAILABLE", `cannot open ${info.path}: ${problem}`, {
        cause,
      });
    }
  }

  get isOnGpu(): boolean {
    return this.info.memory === pb.MemoryKind.MEMORY_KIND_CUDA;
  }

  get byteSize(): number {
    return Number(this.info.byteSize);
  }

  get problem(): TensorLeaseError | undefined {
    return this.session.end ?? this.lost;
  }

  slice(offset: number, byteSize: number): pb.Slice {
    return { leaseId: this.info.id, offset: BigInt(offset), byteSize: BigInt(byteSize) };
  }

  /** Offers it for reuse. No request may be able to touch it. */
  giveBack(): void {
    this.isUsed = true;
    this.#owner.keep(this);
  }

  discard(): void {
    this.#owner.discard(this);
  }

  /** It takes no deadline, since an abandoned write might overwrite a later one. */
  write(bytes: Uint8Array, offset: number): Promise<void> {
    return this.#copy(bytes, offset, async (chunk, position) => {
      if (!this.#file) {
        const request = { leaseId: this.info.id, offset: BigInt(position), data: chunk };
        await this.session.ask(methods.write, request, Deadline.background);
        return chunk.length;
      }
      return chunk.length <= MOST_SYNCHRONOUS_BYTES
        ? writeSync(this.#file.fd, chunk, 0, chunk.length, position)
        : (await this.#file.write(chunk, 0, chunk.length, position)).bytesWritten;
    });
  }

  async zero(): Promise<void> {
    zeros ??= new Uint8Array(CHUNK_BYTES);
    for (let done = 0; done < this.byteSize; done += zeros.length) {
      await this.write(zeros.subarray(0, this.byteSize - done), done);
    }
  }

  read(into: Uint8Array, offset: number): Promise<void> {
    return this.#copy(into, offset, async (chunk, position) => {
      if (!this.#file) {
        const slice = this.slice(position, chunk.length);
        const { data } = await this.session.ask(methods.read, { slice }, Deadline.background);
        chunk.set(data);
        return data.length;
      }
      return chunk.length <= MOST_SYNCHRONOUS_BYTES
        ? readSync(this.#file.fd, chunk, 0, chunk.length, position)
        : (await this.#file.read(chunk, 0, chunk.length, position)).bytesRead;
    });
  }

  /** A copy that is under way finishes first, and later ones fail. */
  async close(): Promise<void> {
    await this.#file?.close().catch(() => {});
  }

  async #copy(
    bytes: Uint8Array,
    offset: number,
    copySome: (chunk: Uint8Array, position: number) => Promise<number>,
  ): Promise<void> {
    const most = this.#file ? FILE_CHUNK_BYTES : CHUNK_BYTES;
    try {
      for (let done = 0; done < bytes.length; ) {
        const count = await copySome(bytes.subarray(done, done + most), offset + done);
        if (count === 0) {
          throw new Error("the file was truncated");
        }
        done += count;
      }
    } catch (cause) {
      if (cause instanceof TensorLeaseError) {
        throw cause;
      }
      const message = `cannot use ${this.info.path}: ${(cause as Error).message}. Lease anew`;
      this.lost ??= new TensorLeaseError("LEASE_LOST", message, { cause });
      throw this.problem;
    }
  }
}
