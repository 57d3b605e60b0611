// Package etcd keeps locks in etcd 3.4 or later. Importing it registers etcd://.
//
// # The recipe
//
// It is that of etcd's own mutex, with modes added. A ticket is the key
// <prefix><name>/<id>, on its client's lease. Its create revision is both its place
// in the queue and its fencing token.
//
//  1. To lock, create the key and read the name's directory, in one transaction
//     (take.go). The ticket holds if no older key conflicts with it (queue.go).
//  2. Otherwise watch the directory until that is so (watch.go). A writer that is far
//     back watches one key ahead of it at first (doze.go).
//  3. To unlock, delete the key (ticket.go).
//  4. Meanwhile renew the lease, and check that the key is still there (renew.go). If
//     the client dies, the lease expires and etcd deletes its keys.
//
// Connections, failover, logins and the lease itself are in the internal package cluster.
//
// # Records
//
// A record is a key outside every name's directory. One transaction writes it if the
// holder's key still has its create revision, and stamps that key with the number of the
// Put, so that an earlier Put which arrives late finds itself overtaken (record.go). A
// record ends with a lease that nobody renews, and that it shares with others (expiry.go).
//
// # Leases and terms
//
// Keys go through Raft, but a lease's timer does not. Each leader keeps its own,
// starts it afresh when it is elected, and proposes to revoke the lease when it runs
// out. A leader that was frozen wakes with timers that missed every renewal made with
// its successor. Its proposals are forwarded and committed like any others, so in
// every release of etcd it can revoke a lease that is in use.
//
// So the lease of the tickets is relied on in one term only. The client reads the term
// before it asks for the lease, and counts a keep-alive only if a later read shows that
// term still. Otherwise it gets a new lease and moves each key there with a Put, which
// keeps the create revision. The former leader can then revoke only an empty lease, or one
// whose deadline the holder has already seen pass. A lease whose keep-alive fails to
// restore the TTL, as behind grpc-proxy with passwords, is replaced in the same way.
//
// # Invariants
//
//   - No leader's timer for a lease ends before the lease's Until. That counts from
//     when a request was sent, and is no longer than the TTL in its reply.
//   - A ticket has the Until of the last lease that its key is known to be on. A retired
//     lease's Until stands still, and every later lease outlasts it.
//   - A key only ever moves to a later lease, and only if it has the create revision
//     that the client knows. So a move that arrives late can neither bring a key back
//     nor shorten its life. No other write to a ticket changes its lease.
//   - A transaction creates at most one ticket of a name, so tokens never tie.
//   - Every key on the lease has a claim (claim.go), or the next renewal deletes it.
//
// model/etcd.pml checks the first three, and shows what fails without each rule.
package etcd
