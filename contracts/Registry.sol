// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

/// The members of one federation, their jobs, and the sealed record of every round.
///
/// Storage holds only what the rules need. Each call is repeated whole in an event, and nodes
/// mirror those. Whatever is accepted here must decode in every node, so all text is checked.
contract Registry {
    /// Who made a call, and when. It leads every event.
    struct Stamp {
        string author;
        address sender;
        uint64 time;
    }

    struct Member {
        address account;
        bool listens;
        bytes32 profile;
        string name;
        Record[] records;
        mapping(uint256 jobAndRound => uint256) recordedRounds;
    }

    struct Record {
        uint64 job;
        uint32 round;
        uint64 height;
        bytes32 payload;
    }

    struct Invitation {
        uint64 expires;
        bool byMajority;
        bool used;
        bytes32 name;
    }

    struct Motion {
        uint16 votes;
        uint16 removalsSeen;
        bool carried;
        mapping(uint256 member => bool) voted;
    }

    struct Job {
        uint64 number;
        uint32 round;
        bool started;
        bool closed;
        bool over;
        uint16 submitter;
        uint16 awaited;
        uint16 witnessesNamed;
        uint16 witnesses;
        uint16 sites;
        uint16 removalsSeen;
        uint8[65536] seats;
        mapping(uint256 round => bytes32[2]) settled;
        mapping(uint256 memberAndTopic => bytes32) posted;
    }

    uint8 constant TRAINER = 1;
    uint8 constant AGGREGATOR = 4;
    uint8 constant WITNESS = 8;
    uint8 constant SEATED = 16;
    uint8 constant APPROVED = 32;
    uint8 constant WITHDRAWN = 64;

    uint16 constant FOUNDER = 1;
    uint256 constant AUDITORS = type(uint256).max;
    uint256 constant MAX_SEALED = 256 * 1024;
    uint256 constant MAX_SEATS = 2000;
    uint256 constant HIGH_BITS = type(uint256).max / 255 * 128;

    uint256 public constant format = 2;
    /// The block that holds the first event.
    uint256 public immutable born = block.number;

    uint16 public memberCount;
    /// True once a job has started: from then on a majority decides, not the founder.
    bool public governed;
    uint16 admitted;
    /// Who deployed a successor, until it has written all that the successor inherits.
    address loader;
    /// The federation's first registry. Witnesses sign for that one, wherever it has moved.
    uint256 firstChain = block.chainid;
    address firstRegistry = address(this);
    uint16[] removals;
    bytes32[] jobIds;
    mapping(uint256 id => Member) members;
    mapping(bytes32 name => uint16) named;
    mapping(address => uint16) acting;
    mapping(address => uint16) addressHolder;
    mapping(bytes32 => uint256) certificateHolder;
    mapping(address => Invitation) invitations;
    mapping(bytes32 => Motion) motions;
    mapping(bytes32 => Job) jobs;

    event Invite(Stamp stamp, address key, bytes certificate, uint64 expires, string name);
    event Remove(Stamp stamp, string member);
    event Cancel(Stamp stamp, bytes32 job);
    event Grant(Stamp stamp, bytes32 job, string auditor, bytes certificate, bytes32 exchange);
    /// The vote just before this event decided its motion.
    event Carried(Stamp stamp);
    event Join(
        Stamp stamp, string name, address account, bytes certificate, bytes32 exchange,
        string endpoints
    );
    event Change(
        Stamp stamp, address account, bytes certificate, bytes32 exchange, string endpoints
    );
    event Submit(Stamp stamp, bytes32 job, bytes roster, bytes payload);
    event Approve(Stamp stamp, bytes32 job);
    /// The approval just before this event was the job's last.
    event Started(Stamp stamp);
    event Provenance(Stamp stamp, bytes32 job, uint32 round, bytes data, bytes model);
    event Settle(
        Stamp stamp, bytes32 job, uint32 round, bool record, bool last, bytes payload,
        bytes signatures
    );
    event Post(Stamp stamp, bytes32 job, uint8 topic, bytes payload);
    event Resign(Stamp stamp);
    event Withdraw(Stamp stamp, bytes32 job);
    event Revoke(Stamp stamp, address key);
    event Dismiss(Stamp stamp, bytes32 job, bytes32 auditor);
    event Inherit(Stamp stamp, bytes history, bytes slots, bool last);

    /// With no founder at all, this is the successor of another registry.
    constructor(
        string memory name, address account, bytes memory certificate, bytes32 exchange,
        string memory endpoints
    ) {
        if (bytes(name).length == 0 && account == address(0)) {
            loader = msg.sender;
            emit Inherit(stamp(0), "", "", false);
        } else {
            admit(name, account, certificate, exchange, endpoints);
        }
    }

    /// A piece of the earlier entries, and of the storage that they give: 32 bytes for a slot and
    /// 32 for its value. The members check both before they move here.
    function inherit(bytes calldata history, bytes calldata slots, bool last) external {
        require(msg.sender == loader, "only a successor's deployer may load it");
        for (uint256 start; start < slots.length; start += 64) {
            assembly ("memory-safe") {
                let from := add(slots.offset, start)
                sstore(calldataload(from), calldataload(add(from, 32)))
            }
        }
        // The slots may have covered `loader`. After a move the founder may be gone.
        loader = last ? address(0) : msg.sender;
        if (last) governed = true;
        emit Inherit(stamp(0), history, slots, last);
    }

    // Members. Where gas has a price, coins sent with a call go on to the new key.

    function invite(address key, bytes calldata certificate, uint64 expires, string calldata name)
        external payable
    {
        uint16 voter = caller();
        require(expires > block.timestamp, "the invitation has expired; make a new one");
        require(
            key != address(0) && addressHolder[key] == 0 && !invitations[key].used,
            "that key has been used; make a new invitation"
        );
        if (bytes(name).length != 0) checkFreeName(name);
        bytes32 fingerprint = checkCertificate(certificate, uint256(uint160(key)) << 16);
        emit Invite(stamp(voter), key, certificate, expires, name);
        bytes32 motion = keccak256(abi.encode(msg.sig, key, fingerprint, expires, name, governed));
        bool carried = decide(motion, voter);
        if (carried) {
            certificateHolder[fingerprint] = uint256(uint160(key)) << 16;
            bytes32 required = bytes(name).length == 0 ? bytes32(0) : keccak256(bytes(name));
            invitations[key] = Invitation(expires, governed, false, required);
        }
        pass(carried ? key : msg.sender);
    }

    /// Any one member can stop an invitation, carried or not: a token may be in a thief's hands.
    function revoke(address key) external {
        uint16 author = caller();
        require(
            key != address(0) && addressHolder[key] == 0 && !invitations[key].used,
            "that key has been used; make a new invitation"
        );
        invitations[key] = Invitation(1, false, true, 0);
        emit Revoke(stamp(author), key);
    }

    function join(
        string calldata name, address account, bytes calldata certificate, bytes32 exchange,
        string calldata endpoints
    ) external payable {
        Invitation storage invitation = invitations[msg.sender];
        require(
            invitation.expires != 0 && loader == address(0),
            "the members have not passed this invitation"
        );
        require(!invitation.used, "the invitation has been used or withdrawn; ask for a new one");
        require(invitation.expires > block.timestamp, "the invitation has expired; make a new one");
        // Or the founder could keep invitations in hand and pack the jury later.
        require(
            invitation.byMajority || !governed,
            "the invitation lapsed when the first job started; ask for a new one"
        );
        require(
            invitation.name == 0 || invitation.name == keccak256(bytes(name)),
            "the invitation is for another name"
        );
        invitation.used = true;
        admit(name, account, certificate, exchange, endpoints);
        pass(account);
    }

    function change(
        address account, bytes calldata certificate, bytes32 exchange, string calldata endpoints
    ) external payable {
        uint16 id = caller();
        delete acting[msg.sender];
        bind(id, account, certificate, exchange, endpoints);
        emit Change(stamp(id), account, certificate, exchange, endpoints);
        pass(account);
    }

    function remove(string calldata member) external {
        uint16 voter = caller();
        uint16 id = present(bytes(member));
        checkRemovable(id);
        emit Remove(stamp(voter), member);
        if (decide(keccak256(abi.encode(msg.sig, id)), voter)) drop(id);
    }

    function resign() external {
        uint16 id = caller();
        checkRemovable(id);
        emit Resign(stamp(id));
        drop(id);
    }

    // Jobs.

    /// A seat in `roster` is four bytes of role flags, the name's length in two, and the name.
    function submit(bytes32 job, bytes calldata roster, bytes calldata payload) external {
        uint16 author = caller();
        Job storage state = jobs[job];
        require(state.number == 0, "that job has been submitted before");
        require(payload.length <= MAX_SEALED, "the sealed payload is over 256 KiB");
        require(roster.length <= 128 * 1024, "the roster is over 128 KiB");
        seat(state, roster);
        // Else a newcomer could end the founder's phase with a job of its own, and gain a veto.
        require(governed || state.seats[FOUNDER] != 0, "the first job must include the founder");
        jobIds.push(job);
        state.number = uint64(jobIds.length);
        state.submitter = author;
        state.removalsSeen = uint16(removals.length);
        emit Submit(stamp(author), job, roster, payload);
        if (state.seats[author] != 0) consent(state, author);
    }

    function approve(bytes32 job) external {
        uint16 author = caller();
        Job storage state = unfinished(job);
        require(state.seats[author] != 0, "the sender is not on the job's roster");
        require(state.seats[author] & APPROVED == 0, "the sender has approved this job already");
        emit Approve(stamp(author), job);
        consent(state, author);
    }

    function cancel(bytes32 job) external {
        uint16 voter = caller();
        Job storage state = unfinished(job);
        emit Cancel(stamp(voter), job);
        if (voter == state.submitter) emit Carried(stamp(voter));
        else if (!poll(keccak256(abi.encode(msg.sig, job)), voter, state)) return;
        state.over = true;
    }

    /// The site keeps its votes, and may still make late entries. A proposal ends with this.
    function withdraw(bytes32 job) external {
        uint16 author = caller();
        Job storage state = unfinished(job);
        uint8 roles = state.seats[author];
        require(roles != 0, "the sender is not on the job's roster");
        require(roles & WITHDRAWN == 0, "the sender has withdrawn from this job already");
        if (roles & WITNESS != 0) state.witnesses--;
        state.seats[author] = roles & ~(AGGREGATOR | WITNESS) | WITHDRAWN;
        state.over = !state.started;
        emit Withdraw(stamp(author), job);
    }

    function grant(
        bytes32 job, string calldata auditor, bytes calldata certificate, bytes32 exchange
    ) external {
        uint16 voter = caller();
        Job storage state = known(job);
        checkName(auditor);
        bytes32 fingerprint = checkCertificate(certificate, AUDITORS);
        emit Grant(stamp(voter), job, auditor, certificate, exchange);
        bytes32 motion = keccak256(abi.encode(msg.sig, job, auditor, fingerprint, exchange));
        if (poll(motion, voter, state)) certificateHolder[fingerprint] = AUDITORS;
    }

    /// Any one of a job's sites can end a grant, for good. `auditor` hashes its certificate.
    function dismiss(bytes32 job, bytes32 auditor) external {
        uint16 author = caller();
        require(known(job).seats[author] != 0, "the sender is not on the job's roster");
        Motion storage motion = motions[keccak256(abi.encode(msg.sig, job, auditor))];
        require(!motion.carried, "that grant has been withdrawn already");
        motion.carried = true;
        emit Dismiss(stamp(author), job, auditor);
    }

    /// Something that all of a job's sites must see alike; one for each site and topic.
    function post(bytes32 job, uint8 topic, bytes calldata payload) external {
        uint16 author = caller();
        Job storage state = known(job);
        require(state.seats[author] != 0, "the sender is not on the job's roster");
        require(state.started, "the job has not started; every site must approve it");
        require(payload.length <= MAX_SEALED, "the sealed payload is over 256 KiB");
        uint256 place = uint256(author) << 8 | topic;
        require(state.posted[place] == 0, "a record cannot be rewritten");
        state.posted[place] = keccak256(payload);
        emit Post(stamp(author), job, topic, payload);
    }

    // Rounds.

    function provenance(bytes32 job, uint32 round, bytes calldata data, bytes calldata model)
        external
    {
        uint16 author = caller();
        Job storage state = known(job);
        require(state.seats[author] & TRAINER != 0, "the sender is not one of the job's trainers");
        require(round != 0 && round <= state.round, "that round has not begun");
        require(data.length <= 16 * 1024, "the sealed data version is over 16 KiB");
        require(model.length <= MAX_SEALED, "the sealed payload is over 256 KiB");
        Member storage member = members[author];
        uint256 word = uint256(state.number) << 32 | round >> 8;
        uint256 bit = uint256(1) << (round & 255);
        require(member.recordedRounds[word] & bit == 0, "a record cannot be rewritten");
        member.recordedRounds[word] |= bit;
        bytes32 payload = keccak256(abi.encode(keccak256(data), keccak256(model)));
        member.records.push(Record(state.number, round, uint64(block.number), payload));
        emit Provenance(stamp(author), job, round, data, model);
    }

    /// A round's close, and then its record. `signatures` holds 65 bytes for each witness.
    function settle(
        bytes32 job, uint32 round, bool record, bool last, bytes calldata payload,
        bytes calldata signatures
    ) external {
        uint16 author = caller();
        Job storage state = unfinished(job);
        require(state.started, "the job has not started; every site must approve it");
        require(
            state.seats[author] & AGGREGATOR != 0, "the sender is not one of the job's aggregators"
        );
        require(round != 0 && round <= state.round, "that round has not begun");
        require(round == state.round && (record || !state.closed), "a record cannot be rewritten");
        require(record == state.closed, "a round's close must come before its record");
        require(payload.length <= MAX_SEALED, "the sealed payload is over 256 KiB");
        Stamp memory by = stamp(author);
        bytes32 digest = sha256(abi.encodePacked(
            "fedjury settlement", firstChain, firstRegistry, job, round, record, last,
            sha256(bytes(by.author)), sha256(payload)
        ));
        checkQuorum(state, digest, signatures);
        state.settled[round][record ? 1 : 0] = digest;
        state.closed = !record;
        if (record && last) state.over = true;
        else if (record) state.round++;
        emit Settle(by, job, round, record, last, payload, signatures);
    }

    // Reading back.

    /// The name of the member who signs with `account` today, or nothing.
    function memberOf(address account) external view returns (string memory) {
        return members[acting[account]].name;
    }

    function provenanceCount(string calldata member) external view returns (uint256) {
        return members[named[keccak256(bytes(member))]].records.length;
    }

    /// The event in block `height` has the sealed values; `payload` hashes their two hashes.
    function provenanceAt(string calldata member, uint256 index)
        external view returns (bytes32 job, uint32 round, uint64 height, bytes32 payload)
    {
        Record[] storage records = members[named[keccak256(bytes(member))]].records;
        require(index < records.length, "the member has no such record");
        Record storage found = records[index];
        return (jobIds[found.job - 1], found.round, found.height, found.payload);
    }

    /// What the witnesses signed, or zero.
    function settlement(bytes32 job, uint32 round, bool record) external view returns (bytes32) {
        return jobs[job].settled[round][record ? 1 : 0];
    }

    // The rules behind the calls.

    function caller() private view returns (uint16 id) {
        id = acting[msg.sender];
        require(id != 0 && loader == address(0), "the sender is not a member");
    }

    function stamp(uint16 id) private view returns (Stamp memory) {
        return Stamp(members[id].name, msg.sender, uint64(block.timestamp));
    }

    function present(bytes calldata name) private view returns (uint16 id) {
        id = named[keccak256(name)];
        require(members[id].account != address(0), "a named site is not a member");
    }

    function known(bytes32 job) private view returns (Job storage state) {
        state = jobs[job];
        require(state.number != 0, "there is no such job");
    }

    function unfinished(bytes32 job) private view returns (Job storage state) {
        state = known(job);
        require(!state.over, "the job is over");
    }

    function checkRemovable(uint16 id) private view {
        require(memberCount > 1, "the last member cannot be removed");
        require(governed || id != FOUNDER, "the founder stays until the first job has started");
    }

    function drop(uint16 id) private {
        delete acting[members[id].account];
        delete members[id].account;
        removals.push(id);
        memberCount--;
    }

    function pass(address to) private {
        // The stipend of 2,300 gas is too little for the receiver to call back in.
        if (msg.value != 0) {
            (bool paid,) = to.call{value: msg.value, gas: 0}("");
            require(paid, "the new key cannot receive coins");
        }
    }

    function admit(
        string memory name, address account, bytes memory certificate, bytes32 exchange,
        string memory endpoints
    ) private {
        checkFreeName(name);
        require(admitted < type(uint16).max, "the federation is full");
        uint16 id = ++admitted;
        memberCount++;
        named[keccak256(bytes(name))] = id;
        members[id].name = name;
        bind(id, account, certificate, exchange, endpoints);
        emit Join(stamp(id), name, account, certificate, exchange, endpoints);
    }

    function bind(
        uint16 id, address account, bytes memory certificate, bytes32 exchange,
        string memory endpoints
    ) private {
        uint16 holder = addressHolder[account];
        require(
            account != address(0) && (holder == 0 || holder == id)
                && invitations[account].expires == 0,
            "that address is taken; make new keys"
        );
        require(bytes(endpoints).length <= 2048, "the endpoints are over 2 KiB");
        characters(bytes(endpoints));
        bytes32 fingerprint = checkCertificate(certificate, id);
        bytes32 profile = keccak256(abi.encode(account, fingerprint, exchange, endpoints));
        Member storage member = members[id];
        require(member.profile != profile, "that would change nothing");
        certificateHolder[fingerprint] = id;
        addressHolder[account] = id;
        acting[account] = id;
        member.account = account;
        member.listens = bytes(endpoints).length != 0;
        member.profile = profile;
    }

    function seat(Job storage state, bytes calldata roster) private {
        uint16 sites;
        uint16 witnesses;
        uint8 every;
        while (roster.length != 0) {
            require(roster.length >= 6, "the roster is malformed");
            uint48 lead = uint48(bytes6(roster));
            uint256 end = 6 + (lead & 0xffff);
            uint8 roles = uint8(lead >> 40 | lead >> 32 | lead >> 24 | lead >> 16);
            require(end <= roster.length && roles < SEATED, "the roster is malformed");
            require(++sites <= MAX_SEATS, "the roster has over 2,000 seats");
            uint16 id = present(roster[6:end]);
            require(state.seats[id] == 0, "a site is on the roster twice");
            if (roles & AGGREGATOR != 0) {
                require(roles & WITNESS != 0, "every aggregator must be a witness");
                require(members[id].listens, "every aggregator must have an endpoint");
            }
            if (roles & WITNESS != 0) witnesses++;
            state.seats[id] = roles | SEATED;
            every |= roles;
            roster = roster[end:];
        }
        require(every & TRAINER != 0, "a job needs a trainer");
        require(every & AGGREGATOR != 0, "a job needs an aggregator");
        state.sites = state.awaited = sites;
        state.witnesses = state.witnessesNamed = witnesses;
    }

    function consent(Job storage state, uint16 site) private {
        state.seats[site] |= APPROVED;
        if (--state.awaited != 0) return;
        state.started = governed = true;
        state.round = 1;
        emit Started(stamp(site));
    }

    /// Removals are counted lazily, so that none has to walk through every job.
    function countRemovals(Job storage state) private {
        for (; state.removalsSeen < removals.length; state.removalsSeen++) {
            uint8 roles = state.seats[removals[state.removalsSeen]];
            if (roles != 0) state.sites--;
            if (roles & WITNESS != 0) state.witnesses--;
        }
    }

    /// A vote among all members.
    function decide(bytes32 motion, uint16 voter) private returns (bool) {
        require(
            governed || voter == FOUNDER, "only the founder decides until the first job has started"
        );
        return tally(motions[motion], voter, governed ? memberCount : 1);
    }

    /// A vote among a job's sites.
    function poll(bytes32 motion, uint16 voter, Job storage state) private returns (bool) {
        require(state.seats[voter] != 0, "the sender is not on the job's roster");
        countRemovals(state);
        return tally(motions[motion], voter, state.sites);
    }

    /// A second vote counts for nothing, but carries a motion that removals have made a majority.
    function tally(Motion storage motion, uint16 voter, uint16 voters) private returns (bool) {
        require(!motion.carried, "the motion has been carried already");
        if (motion.votes == 0) motion.removalsSeen = uint16(removals.length);
        for (; motion.removalsSeen < removals.length; motion.removalsSeen++) {
            if (motion.voted[removals[motion.removalsSeen]]) motion.votes--;
        }
        bool again = motion.voted[voter];
        if (!again) {
            motion.voted[voter] = true;
            motion.votes++;
        }
        motion.carried = motion.votes > voters / 2;
        require(motion.carried || !again, "the sender has voted for this already");
        if (motion.carried) emit Carried(stamp(voter));
        return motion.carried;
    }

    function checkQuorum(Job storage state, bytes32 digest, bytes calldata signatures) private {
        require(signatures.length % 65 == 0, "a signature is malformed");
        countRemovals(state);
        uint256 count = signatures.length / 65;
        require(
            count > state.witnesses / 2 && count > state.witnessesNamed / 3,
            "too few witnesses have signed"
        );
        bytes memory seen = new bytes(uint256(admitted) + 1);
        for (uint256 start; start < signatures.length; start += 65) {
            bytes32 r;
            bytes32 s;
            uint8 v;
            assembly ("memory-safe") {
                let from := add(signatures.offset, start)
                r := calldataload(from)
                s := calldataload(add(from, 32))
                v := byte(0, calldataload(add(from, 64)))
            }
            require(v < 2, "a signature is malformed");
            uint16 id = acting[ecrecover(digest, v + 27, r, s)];
            require(
                state.seats[id] & WITNESS != 0,
                "a signature is not by one of the job's witnesses, or is for something else"
            );
            require(seen[id] == 0, "one witness is counted twice");
            seen[id] = 0x01;
        }
    }

    function checkCertificate(bytes memory certificate, uint256 holder)
        private view returns (bytes32 fingerprint)
    {
        require(
            certificate.length != 0 && certificate.length <= 4096,
            "a certificate must have 1 to 4,096 bytes"
        );
        fingerprint = keccak256(certificate);
        uint256 current = certificateHolder[fingerprint];
        require(current == 0 || current == holder, "that certificate is taken; make new keys");
    }

    function checkFreeName(string memory name) private view {
        checkName(name);
        require(named[keccak256(bytes(name))] == 0, "that name is taken; choose another");
    }

    function checkName(string memory name) private pure {
        uint256 size = bytes(name).length;
        require(
            size != 0 && size <= 256 && characters(bytes(name)) <= 64,
            "a name must have 1 to 64 characters"
        );
    }

    /// Count the characters of well-formed UTF-8 (RFC 3629), and refuse anything else.
    function characters(bytes memory text) private pure returns (uint256 count) {
        for (uint256 i; i < text.length; count++) {
            uint256 word;
            assembly ("memory-safe") { word := mload(add(add(text, 32), i)) }
            uint256 left = text.length - i;
            if (left < 32) word &= ~(type(uint256).max >> 8 * left);
            if (word & HIGH_BITS == 0) {
                if (left <= 32) return count + left;
                i += 32;
                count += 31;
                continue;
            }
            uint256 pair = word >> 240;
            uint256 size = pair < 0x8000 ? 1 : pair < 0xe000 ? 2 : pair < 0xf000 ? 3 : 4;
            bool valid = size == 1 || pair >= 0xc280 && pair < 0xe000
                || pair >= 0xe0a0 && pair < 0xeda0 || pair >= 0xee80 && pair < 0xf000
                || pair >= 0xf090 && pair < 0xf490;
            for (uint256 j = 1; j < size; j++) valid = valid && (word >> 254 - 8 * j) & 3 == 2;
            require(valid, "text must be UTF-8");
            i += size;
        }
    }
}
