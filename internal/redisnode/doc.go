// Package redisnode keeps ticket queues on one Redis: a single server, the master
// behind Sentinel, or a Cluster. The redis backend uses one [Node], and the
// redlock backend a quorum of them.
//
// # The protocol
//
// Every operation is one function of a Lua script, so it is atomic. The key of a
// name exists while anyone holds it, as SET NX PX would make it. Waiters and
// readers are in side keys, each with an expiry of its own. Whichever operation
// frees a name also grants it to the head of the queue, and tells the waiter's
// client. docs/storage-format.md has the keys.
//
// queue.lua and ops.lua are the whole protocol. quick.lua and line.lua come before
// them, and are short cuts for the common cases that must give the same results.
// server.lua begins the script and describes its arguments, and run.lua ends it.
//
// # Invariants
//
//   - Every operation is idempotent on the ticket's ID, since a reply can be lost.
//   - A ticket is valid for [Config.Validity] from when the request was sent. A
//     grant keeps the waiter's expiry, so it needs no confirmation.
//   - A token is above the counter and the clock, so it outlives a loss of data.
//   - Messages can be lost. A waiter is also told when to look again, and a
//     [Listener] hears when it may have missed some.
//   - One run of the script does a bounded amount of work.
//
// # From a call to a server
//
// node.go picks the master of an operation's key from a topology: a fixed client,
// the caller's Cluster client, or a directory that follows Sentinel or Cluster.
// Each master is a server, with its own lane of merged requests and its own
// subscription, so that none waits for another. send.go turns a batch into runs of
// the script, and trip.go takes them there, over conn.go or a lent client: one
// that the application owns and has given to [Borrow]. op.go reads the replies, and
// listen.go hears of later grants. Renewals skip the lane: see bulk.go.
// docs/design.md follows one Lock all the way.
//
// # Beside the locks
//
// record.go sends the scripts for records and for the health check, on a second
// lane. watch.go keeps a second subscription while any name is watched. review.go
// keeps what the server says of itself up to date.
package redisnode
