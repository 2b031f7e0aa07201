// Loaded into each @ethereumjs/client validator. It mends when and what one seals.
//
// The client announces a block once, and neither of two validators may seal twice in a row. So a
// block sealed before they have met, or by both at once, stops the chain for good. And one that
// seals before it has run the last block fails, and must try again. And a transaction that
// stays in the pool once it is mined blocks all of its sender's later ones.
import { Miner } from "../../node_modules/@ethereumjs/client/dist/esm/src/miner/miner.js";

const assemble = Miner.prototype.assembleBlock;

let busy = false;

async function mayAssemble({ service: { chain, pool }, config, execution, period }) {
  const { number, timestamp } = chain.blocks.latest.header;
  const [signer] = config.accounts[0];
  return (
    pool.size > 0 &&
    Date.now() >= Number(timestamp) * 1000 + period &&
    (await chain.blockchain.consensus.cliqueSignerInTurn(signer, number + 1n)) &&
    // The state root alone shows too early: while the block is still being run.
    (await chain.blockchain.getIteratorHead()).header.number === number &&
    !execution.running
  );
}

async function dropMined({ service: { txPool }, execution }) {
  const { stateManager } = await execution.vm.shallowCopy();
  for (const { tx, hash } of [...txPool.pool.values()].flat()) {
    const sender = await stateManager.getAccount(tx.getSenderAddress());
    if (tx.nonce < (sender?.nonce ?? 0n)) txPool.removeByHash(hash, tx);
  }
}

Miner.prototype.assembleBlock = async function () {
  if (busy) return;
  busy = true;
  const { chain } = this.service;
  const parent = chain.blocks.latest;
  try {
    if (await mayAssemble(this)) {
      await dropMined(this);
      if (chain.blocks.latest === parent) await assemble.call(this);
    }
  } catch (error) {
    this.config.logger.warn(`No block this time: ${error.message}`);
    this.assembling = false;
  }
  busy = false;
  await this.queueNextAssembly(200);
};
