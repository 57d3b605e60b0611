/*
 * The lease-and-term rule of backend/etcd, whose doc.go explains it.
 *
 * A client takes a lock and keeps it through elections and restarts, while a rival
 * takes the same lock whenever it is first in the queue. Requests and replies are
 * delayed or lost, and a write that was given up on can land at any later time. A
 * former leader still answers keep-alives, and revokes leases by its own timers.
 *
 * It checks that the two never hold at once, and that no holder has a lower token
 * than the one before. It leaves out modes, marks, clock drift and concurrent renewals.
 *
 * Each of these takes out one rule, and must then give a counterexample:
 *
 * WITHOUT_ONE_TERM: a keep-alive counts only in the term that the lease is tied to
 * WITHOUT_TERM_BEFORE_GRANT: the lease is tied to a term that was read before the grant
 * WITHOUT_QUORUM_READ: the term comes from a linearizable read, not from the keep-alive's header
 * WITHOUT_READ_AFTER_KEEP_ALIVE: that read follows the keep-alive
 * WITHOUT_SEND_TIME: validity counts from when the request was sent
 * WITHOUT_TTL_IN_REPLY: validity is the TTL in the reply, which from a proxy is the time left
 * WITHOUT_CONFIRMED_MOVE: a ticket has its old deadline until its move is confirmed
 * WITHOUT_REVISION_GUARD: a move applies only to the key of the known create revision
 * WITHOUT_LATER_LEASE_GUARD: a move never takes a key to an earlier lease
 * WITHOUT_LEASE_OF_FOUND_KEY: a retried take that finds its key does not assume which lease it is on
 */

#define TTL    2 /* in ticks */
#define LEASES 3
#define TERMS  2
#define NEVER  9 /* a timer that is not running */

/* What Raft has committed. Lease 0 is none, and revision 0 is a key that is absent. */
byte term = 1, revision;
bool alive[LEASES + 1];
byte keyRev, keyLease, rivalRev;

/* The ticks until the leader finds a lease expired, and until any former leader does. */
byte timer[LEASES + 1], staleTimer[LEASES + 1];

/* The client. Its deadlines count down too. */
byte lease, leaseTerm, lastID; /* lease is 0 once it is retired */
byte until[LEASES + 1];
byte left;                     /* TTL, less the age of the request in flight */
byte token, ticketLease;       /* the key's revision, and the lease it is known to be on */
bool first;                    /* a read has shown no key ahead of it */

/* One write that is still in the network. */
mtype = { none, take, move };
mtype late = none;
byte lateLease;

bool rivalHolds;
byte lastToken;

#define holds (first && until[ticketLease] > 0)

inline check() {
	if
	:: holds -> assert(!rivalHolds); assert(token >= lastToken); lastToken = token
	:: else
	fi
}

inline countDown(t) {
	if
	:: t > 0 && t != NEVER -> t--
	:: else
	fi
}

inline applyTake(to) {
	if
	:: alive[to] && keyRev == 0 && revision < 4 -> revision++; keyRev = revision; keyLease = to
	:: else
	fi
}

inline applyMove(to, done) {
	if
#ifdef WITHOUT_LATER_LEASE_GUARD
	:: alive[to] && keyRev == token -> keyLease = to; done = true
#else
	:: alive[to] && keyRev == token && keyLease <= to -> keyLease = to; done = true
#endif
#ifdef WITHOUT_REVISION_GUARD
	:: alive[to] && keyRev == 0 -> applyTake(to); done = true
#endif
	:: else -> done = false
	fi
}

inline revoke(l) {
	alive[l] = false; timer[l] = 0; staleTimer[l] = 0;
	if
	:: keyLease == l -> keyRev = 0; keyLease = 0
	:: else
	fi
}

#define expired(l) (alive[l] && (timer[l] == 0 || staleTimer[l] == 0))

/* A new leader starts every timer afresh. After a restart, the old one's are gone. */
inline elect(oldLeaderLives) {
	term++;
	for (i : 1 .. LEASES) {
		if
		:: alive[i] ->
			if
			:: oldLeaderLives && timer[i] < staleTimer[i] -> staleTimer[i] = timer[i]
			:: else
			fi;
			timer[i] = TTL
		:: else
		fi
	}
	i = 0
}

active proctype world() {
	byte i;
	bool done;
end:
	do
	:: d_step {
		countDown(left);
		for (i : 1 .. LEASES) { countDown(timer[i]); countDown(staleTimer[i]); countDown(until[i]) }
		i = 0
	}
	:: d_step { term < TERMS -> elect(true) }
	:: d_step { term < TERMS -> elect(false) }
	:: d_step { expired(1) -> revoke(1) }
	:: d_step { expired(2) -> revoke(2) }
	:: d_step { expired(3) -> revoke(3) }
	:: d_step { late == take -> applyTake(lateLease); late = none; lateLease = 0 }
	:: d_step { late == move -> applyMove(lateLease, done); done = false; late = none; lateLease = 0 }
	od
}

/* The rival's own lease never expires. */
active proctype rival() {
	d_step { revision++; rivalRev = revision }
	d_step {
		keyRev == 0 || keyRev > rivalRev ->
		rivalHolds = true; assert(!holds); assert(rivalRev > lastToken); lastToken = rivalRev
	}
	d_step { rivalHolds = false; rivalRev = 0 }
}

/* Each atomic block is one event, at the client or at etcd. Anything can come between two.
 * A request that is timed arrives at once, which is the worst case: a delay only
 * starts the leader's timer later. Values that no longer matter are set to zero. */
active proctype client() {
	byte seen, ttl, header;
	bool done;
end:
	do
	/* Get a lease. One whose reply was lost would stay empty, so it is left out. */
	:: atomic { lease == 0 && lastID < LEASES -> leaseTerm = term }
		d_step { lastID++; left = TTL; alive[lastID] = true; timer[lastID] = TTL; staleTimer[lastID] = NEVER }
		d_step {
#ifdef WITHOUT_TERM_BEFORE_GRANT
			leaseTerm = term;
#endif
			lease = lastID; until[lease] = left; left = 0
		}

	/* Renew it, or retire it. */
	::
#ifdef WITHOUT_READ_AFTER_KEEP_ALIVE
		seen = term;
#endif
		atomic {
			lease != 0 -> left = TTL;
			if
			:: alive[lease] && timer[lease] > 0 -> timer[lease] = TTL; ttl = TTL; header = term /* the leader */
			:: term > leaseTerm -> ttl = TTL; header = leaseTerm /* a former leader */
			:: ttl = timer[lease]; header = term /* a proxy that does not renew */
			fi;
#ifdef WITHOUT_QUORUM_READ
			seen = header;
#endif
			header = 0
		}
#if !defined(WITHOUT_QUORUM_READ) && !defined(WITHOUT_READ_AFTER_KEEP_ALIVE)
		seen = term;
#endif
		atomic {
#ifdef WITHOUT_ONE_TERM
			leaseTerm = (seen == term -> seen : leaseTerm);
#endif
#ifdef WITHOUT_SEND_TIME
			left = TTL;
#endif
#ifdef WITHOUT_TTL_IN_REPLY
			ttl = (ttl > 0 -> TTL : 0);
#endif
			if
			:: seen == leaseTerm && left + ttl > TTL + until[lease] -> until[lease] = left + ttl - TTL; check()
			:: until[lease] = (lease == ticketLease -> until[lease] : 0); lease = 0; leaseTerm = 0
			:: skip /* the reply is lost */
			fi;
			seen = 0; ttl = 0; left = 0
		}

	/* Store the ticket, unless an earlier attempt has. */
	:: atomic { lease != 0 && token == 0 && late == none -> late = take; lateLease = lease }
	:: atomic {
			lease != 0 && token == 0 -> applyTake(lease); token = keyRev;
#ifdef WITHOUT_LEASE_OF_FOUND_KEY
			ticketLease = (token != 0 -> lease : 0)
#else
			ticketLease = (keyLease == lease -> lease : 0)
#endif
		}

	/* Read the queue. */
	:: atomic { token != 0 && !first && keyRev == token && (rivalRev == 0 || rivalRev > token) }
		atomic { first = true; check() }

	/* Move the ticket to the current lease. */
	:: atomic {
			lease != 0 && token != 0 && ticketLease != lease && late == none -> late = move; lateLease = lease;
#ifdef WITHOUT_CONFIRMED_MOVE
			ticketLease = lease; check()
#endif
		}
	:: atomic { lease != 0 && token != 0 && ticketLease != lease -> applyMove(lease, done) }
		atomic {
			if
			:: done -> until[ticketLease] = 0; ticketLease = lease; done = false; check()
			:: else
			fi
		}
	od
}
