// Loaded into each @ethereumjs/client validator. It changes when one seals, and nothing else.
//
// The client announces a block once, and neither of two validators may seal twice in a row. So a
// block sealed before they have met, or by both at once, stops the chain for good. And one that
// seals before it has run the last block stops with an uncaught error.
import { Miner } from "../../node_modules/@ethereumjs/client/dist/esm/src/miner/miner.js";

const assemble = Miner.prototype.assembleBlock;

Miner.prototype.assembleBlock = async function () {
  const { chain, pool } = this.service;
  const { number, stateRoot, timestamp } = chain.blocks.latest.header;
  const [signer] = this.config.accounts[0];
  if (
    pool.size > 0 &&
    Date.now() >= Number(timestamp) * 1000 + this.period &&
    (await chain.blockchain.consensus.cliqueSignerInTurn(signer, number + 1n)) &&
    (await this.execution.vm.stateManager.hasStateRoot(stateRoot))
  ) {
    await assemble.call(this);
  }
  await this.queueNextAssembly(200);
};
