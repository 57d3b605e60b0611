// Package zookeeper is the ZooKeeper backend. Importing it registers the
// zookeeper:// and zk:// schemes:
//
//	zookeeper://user:password@h1:2181,h2:2181,h3:2181?prefix=/locks/
//
// # The recipe
//
// This is the lock recipe of ZooKeeper's documentation, with its shared locks.
// Each name has a container node, <prefix><name>, whose children are its queue.
//
//  1. To ask for the lock, create an ephemeral sequential child. The server
//     numbers it, and deletes it if the client's session ends (enqueue.go).
//  2. List the children in order. If none ahead conflicts with yours, you hold
//     the lock (queue.go). The rule is [backend.Ticket.Blockers].
//  3. Otherwise watch the child that blocks you, and decide again when it goes
//     or changes (wait.go).
//  4. To unlock, delete your child (remove.go).
//
// The fencing token is the child's czxid, the number of the transaction that
// created it. The reply to step 1 also counts the children, so a free lock takes
// one request.
//
// # The lease
//
// All of a client's tickets share its session, and the TTL in force is the
// session timeout that the server grants. The recipe lets a holder believe in its
// lock until a server says that the session has expired, which a holder that is
// cut off never hears. So the client works out a time before which the leader
// cannot expire the session, from heartbeats that went through a quorum, and
// every state carries that time. A renewal adds a check that each node is still
// there (renew.go). The internal package session keeps that time, and hides
// connections and failover.
//
// # Records and watches
//
// A record is a persistent node outside all queues. One Multi writes it and
// rewrites the holder's node, so it needs the hold (record.go). The same Multi files
// it in an index by time, through which every client deletes what has expired
// (expiry.go). An observer has a persistent watch on the container (watch.go).
//
// # Invariants
//
//   - Children join only at the end. A listing that shows a node therefore shows
//     all that can block it, however old the listing is.
//   - A ticket is reported only through a connection of the session that owns its
//     node, and only with that connection's deadline. A node is never carried over
//     to a new session.
//   - One transaction never creates two nodes of one name, so tokens differ.
//   - A node's name starts with its ticket's ID. After a create whose reply was
//     lost, the node can be found, and is adopted or deleted.
//   - Every node of the session has an entry in the client, and an entry that
//     nobody renews is swept. A new connection lists the session's nodes to keep
//     this true, since a live session would keep a forgotten node for ever.
//   - The paths of a session's nodes fit in one packet together, as the
//     transaction that ends the session lists them all.
//   - A record and its entry in the index come and go in one transaction, and the
//     entry is named for one Put. So a late sweep cannot delete a newer record.
//   - A connection presents the client's past logins too, so a rotation does not
//     lock it out of its own nodes (login.go).
package zookeeper
